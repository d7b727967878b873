//! Registers with the proxy, as vLLM's MoRI-IO connector does.

use std::{net::SocketAddr, rc::Rc, time::Duration};

use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::{Fault, Mode, Role, SimConfig, engine::Engine, zmtp::Zmtp};

const RECONNECT: Duration = Duration::from_millis(100);

impl SimConfig {
    pub fn registration(&self) -> Value {
        let role = if self.role == Role::Prefill { "P" } else { "D" };
        let address = format!("{}:{}", self.host, self.port);
        let mut payload = match self.is_0_19() {
            true => json!({
                "type": "register", "role": role, "index": "1",
                "request_address": format!("http://{address}/v1/completions"),
                "handshake_port": self.handshake_port, "notify_port": self.notify_port,
            }),
            false => {
                json!({"type": role, "http_address": address, "zmq_address": self.zmq_address()})
            }
        };
        payload["dp_size"] = self.dp.into();
        payload["tp_size"] = self.tp.into();
        payload["transfer_mode"] = if self.mode == Mode::Read {
            "READ"
        } else {
            "WRITE"
        }
        .into();
        payload
    }
}

pub(super) async fn beat(engine: Rc<Engine>, proxy: SocketAddr) {
    let payload = rmp_serde::to_vec(&engine.config.registration()).expect("JSON fits msgpack");
    let period = Duration::from_secs(if engine.config.is_0_19() { 5 } else { 3 });
    loop {
        if let Ok(mut socket) = Zmtp::dealer(proxy).await {
            while (engine.has(Fault::NoHeartbeat) || socket.send(&payload).await.is_ok())
                && timeout(period, socket.closed()).await.is_err()
            {}
        }
        sleep(RECONNECT).await;
    }
}
