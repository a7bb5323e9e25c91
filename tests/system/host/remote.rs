//! A daemon's TLS listener, set up by the manual's own commands and configuration.

use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::process::Command;

use serde_json::Value;

use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Fixture, RunExt};

/// The first block in this language in the manual.
pub fn from_manual(language: &str) -> &'static str {
    let manual = include_str!("../../../docs/executor.md");
    manual.split(&format!("```{language}\n")).nth(1).unwrap().split("```").next().unwrap()
}

pub struct Remote {
    pub address: SocketAddr,
}

impl Remote {
    /// Makes the certificates of the node and of `planner`, beside the configuration.
    pub fn prepare(fixture: &Fixture) -> Self {
        // On a loopback address of its own, nobody takes the port while the daemon is down.
        let inode = std::os::unix::fs::MetadataExt::ino(&fixture.work.metadata().unwrap());
        let [.., high, middle, low] = inode.to_be_bytes();
        let host = Ipv4Addr::new(127, high.clamp(1, 254), middle, low);
        let address = TcpListener::bind((host, 0)).unwrap().local_addr().unwrap();
        let commands = from_manual("sh").replace("DNS:gpu1.example.org", &format!("IP:{host}"));
        fixture.sh(Root, &format!("set -e; cd ..\n{commands}")).ok();
        Self { address }
    }

    /// In it, `planner` acts for Alice and Bob.
    pub fn config(&self) -> String {
        from_manual("toml")
            .replace("0.0.0.0:7443", &self.address.to_string())
            .replace("alice", &Alice.name())
            .replace("bob", &Bob.name())
    }

    /// As the client whose files have this name.
    pub fn curl(&self, fixture: &Fixture, client: &str, path: &str) -> Command {
        let line = "exec curl -sSN --cacert ../node.crt --cert ../$0.crt --key ../$0.key \"$@\"";
        let mut curl = fixture.shell(Root, line);
        curl.args([client, &format!("https://{}{path}", self.address)]);
        curl
    }

    #[track_caller]
    pub fn call(&self, fixture: &Fixture, client: &str, line: &str, body: &str) -> (u16, Value) {
        let (method, path) = line.split_once(' ').unwrap();
        let mut curl = self.curl(fixture, client, path);
        let answer = curl.args(["-X", method, "-d", body, "-w", "\n%{http_code}"]).run().ok();
        let (body, status) = answer.rsplit_once('\n').unwrap();
        (status.parse().unwrap(), body.parse().unwrap())
    }
}

/// Makes a further client's certificate, and returns its table.
pub fn make_client(fixture: &Fixture, name: &str, users: &[&str]) -> String {
    let command = from_manual("sh").lines().last().unwrap().replace("planner", name);
    fixture.sh(Root, &format!("cd .. && {command}")).ok();
    format!(
        "[[api.tls.clients]]\nname = {name:?}\ncertificate = \"{name}.crt\"\nusers = {users:?}\n"
    )
}
