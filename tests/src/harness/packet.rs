//! Ethernet frames built layer by layer, and a way to run them through a loaded XDP program.

use std::{net::SocketAddr, time::Duration};

use aya::programs::{TestRun, TestRunOptions, Xdp, loaded_programs};
use aya_obj::programs::XdpAttachType;

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;

#[derive(Clone)]
pub struct Packet {
    pub source: SocketAddr,
    pub destination: SocketAddr,
    pub protocol: u8,
    pub tcp_flags: u8,
    /// The tags' types, outermost first.
    pub vlans: Vec<u16>,
    pub ipv4_options: usize,
    pub ipv4_fragment: u16,
    pub payload: usize,
}

impl Packet {
    pub fn tcp(source: &str, destination: &str, tcp_flags: u8) -> Self {
        Self {
            source: source.parse().expect("an address"),
            destination: destination.parse().expect("an address"),
            protocol: 6,
            tcp_flags,
            vlans: Vec::new(),
            ipv4_options: 0,
            ipv4_fragment: 0x4000,
            payload: 0,
        }
    }

    /// Whatever the protocol, what follows the IP header is shaped like TCP, so that only the
    /// protocol's number tells them apart.
    pub fn bytes(&self) -> Vec<u8> {
        let mut transport = [
            self.source.port().to_be_bytes(),
            self.destination.port().to_be_bytes(),
        ]
        .concat();
        transport.extend([
            0,
            0,
            0,
            1,
            0,
            0,
            0,
            0,
            0x50,
            self.tcp_flags,
            0xff,
            0xff,
            0,
            0,
            0,
            0,
        ]);
        transport.extend((0..self.payload).map(|index| index as u8));

        let mut frame = vec![2, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 2];
        for tag in &self.vlans {
            frame.extend([tag.to_be_bytes(), 7u16.to_be_bytes()].concat());
        }
        match (self.source, self.destination) {
            (SocketAddr::V4(source), SocketAddr::V4(destination)) => {
                let header = 20 + self.ipv4_options;
                frame.extend([0x08, 0x00, 0x40 | (header / 4) as u8, 0]);
                frame.extend(
                    [(header + transport.len()) as u16, 1, self.ipv4_fragment]
                        .map(u16::to_be_bytes)
                        .concat(),
                );
                frame.extend(
                    [
                        [64, self.protocol, 0, 0],
                        source.ip().octets(),
                        destination.ip().octets(),
                    ]
                    .concat(),
                );
                frame.extend(vec![1; self.ipv4_options]);
            }
            (SocketAddr::V6(source), SocketAddr::V6(destination)) => {
                frame.extend([0x86, 0xdd, 0x60, 0, 0, 0]);
                frame
                    .extend([(transport.len() as u16).to_be_bytes(), [self.protocol, 64]].concat());
                frame.extend([source.ip().octets(), destination.ip().octets()].concat());
            }
            _ => panic!("the two addresses are of different families"),
        }
        [frame, transport].concat()
    }
}

/// A program that some process has loaded, run with `BPF_PROG_TEST_RUN`.
pub struct XdpProgram(Xdp);

impl XdpProgram {
    pub fn with_id(id: u32) -> Self {
        let info = loaded_programs()
            .flatten()
            .find(|info| info.id() == id)
            .expect("the program is loaded");
        Self(
            Xdp::from_program_info(info, "guard".into(), XdpAttachType::Interface)
                .expect("it is an XDP program"),
        )
    }

    fn run(&self, frame: &[u8], repeat: u32) -> (bool, Duration) {
        let mut after = vec![0; frame.len() + 256];
        let options = TestRunOptions {
            data_in: Some(frame),
            data_out: Some(&mut after),
            repeat,
            ..Default::default()
        };
        let result = self.0.test_run(options).expect("the kernel runs it");
        assert_eq!(
            &after[..result.data_size_out as usize],
            frame,
            "the packet was changed"
        );
        assert!(
            matches!(result.return_value, 1 | 2),
            "neither a drop nor a pass"
        );
        (result.return_value == 2, result.duration)
    }

    pub fn passes(&self, frame: &[u8]) -> bool {
        self.run(frame, 1).0
    }

    /// The mean over many runs.
    pub fn time_to_pass(&self, frame: &[u8]) -> Duration {
        let (passed, time) = self.run(frame, 5_000_000);
        assert!(passed);
        time
    }
}
