//! The openings that settings make in the image's firewall, which drops everything else.

use std::fmt::Write;
use std::net::IpAddr;
use std::num::NonZeroU16;
use std::process::Command;

use anyhow::Result;
use ipnet::IpNet;
use kesbox_policy::Quoted;
use serde::Deserialize;

use super::{AGENT_PORT, GATEWAY_PORT, system};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Firewall {
    /// Who may reach the key server.
    clients: Vec<Network>,
    /// Who may reach the gateway.
    operators: Vec<Network>,
    #[serde(default)]
    outbound: Vec<Destination>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Destination {
    to: Network,
    port: NonZeroU16,
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Network(IpNet);

/// Replaces the openings in one step. With no settings, only the gateway is open.
pub fn apply(firewall: Option<&Firewall>) -> Result<()> {
    let script = script(firewall)?;
    system::run_with_input(Command::new("nft").args(["--file", "-"]), script.as_bytes()).map(drop)
}

fn script(firewall: Option<&Firewall>) -> Result<String> {
    const INBOUND: &str = "inet kesbox inbound";
    const OUTBOUND: &str = "inet kesbox outbound";
    let mut script = format!("flush chain {INBOUND}\nflush chain {OUTBOUND}\n");
    let Some(Firewall { clients, operators, outbound }) = firewall else {
        return Ok(script + &format!("add rule {INBOUND} tcp dport {GATEWAY_PORT} accept\n"));
    };
    let openings = (clients.iter().map(|from| (INBOUND, "saddr", from, AGENT_PORT)))
        .chain(operators.iter().map(|from| (INBOUND, "saddr", from, GATEWAY_PORT)))
        .chain(outbound.iter().map(|out| (OUTBOUND, "daddr", &out.to, out.port.get())));
    for (chain, end, Network(network), port) in openings {
        let family = if network.addr().is_ipv4() { "ip" } else { "ip6" };
        writeln!(script, "add rule {chain} {family} {end} {network} tcp dport {port} accept")?;
    }
    Ok(script)
}

impl TryFrom<String> for Network {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let network = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
        network.map(|network| Self(network.trunc())).map_err(|_| {
            format!("{} is neither an IP address nor a network such as 10.0.0.0/8", Quoted(&text))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_entry_opens_one_port() {
        let yaml = "{clients: [10.1.2.3/8], operators: ['fd00::1'], outbound: [{to: 10.0.0.9, port: 1792}]}";
        let script = script(Some(&serde_saphyr::from_str(yaml).unwrap())).unwrap();
        assert_eq!(
            script.lines().skip(2).collect::<Vec<_>>(),
            [
                "add rule inet kesbox inbound ip saddr 10.0.0.0/8 tcp dport 7373 accept",
                "add rule inet kesbox inbound ip6 saddr fd00::1/128 tcp dport 7374 accept",
                "add rule inet kesbox outbound ip daddr 10.0.0.9/32 tcp dport 1792 accept",
            ]
        );
    }

    #[test]
    fn only_addresses_reach_the_script() {
        for text in ["hsm.example", "10.0.0.1; flush ruleset", "10.0.0.0/33", ""] {
            assert!(Network::try_from(text.to_owned()).is_err(), "{text}");
        }
    }
}
