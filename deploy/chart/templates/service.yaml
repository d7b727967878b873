apiVersion: v1
kind: Service
metadata:
  {{- include "pdproxy.metadata" . | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "pdproxy.selector" . | nindent 4 }}
  ports:
    - name: http
      port: {{ .Values.service.port }}
      targetPort: {{ int (include "pdproxy.clientPorts" . | fromJson).target }}
