//! Rolls the chart out under load, with Kubernetes' real control plane and a stand-in kubelet.

mod control_plane;
mod kubelet;
mod load;
mod network;
mod pod;
mod steps;
