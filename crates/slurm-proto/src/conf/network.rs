//! Reads the network settings of `slurm.conf`: slurmctld's addresses, the listen address and `AuthInfo`.

use anyhow::{Context, ensure};

use super::nodes::Endpoint;
use super::syntax::Line;

/// The options of `AuthInfo`. A bare path is the socket.
pub fn authentication(settings: &Line) -> Line {
    let option = |word: &str| match word.split_once('=') {
        Some((key, value)) => Some((key.to_owned(), value.to_owned())),
        None => word.starts_with('/').then(|| ("socket".to_owned(), word.to_owned())),
    };
    Line {
        place: format!("{}: AuthInfo", settings.place),
        pairs: settings.words("AuthInfo").filter_map(option).collect(),
    }
}

pub fn controllers(settings: &Line) -> anyhow::Result<Vec<Endpoint>> {
    let ports = settings.get("SlurmctldPort").unwrap_or("6817");
    let port = ports.split('-').next().unwrap_or(ports).parse();
    let port = port.with_context(|| format!("{}: SlurmctldPort={ports}", settings.place))?;
    let address = |host: &str| {
        host.split_once('(').map_or(host, |(_, address)| address.trim_end_matches(')')).to_owned()
    };
    let mut hosts: Vec<String> =
        settings.all("SlurmctldHost").flat_map(|hosts| hosts.split(',')).map(address).collect();
    if hosts.is_empty() {
        let older = [("ControlAddr", "ControlMachine"), ("BackupAddr", "BackupController")];
        hosts.extend(
            older
                .iter()
                .filter_map(|(address, name)| settings.get(address).or(settings.get(name)))
                .map(str::to_owned),
        );
    }
    ensure!(!hosts.is_empty(), "{}: it has no SlurmctldHost", settings.place);
    hosts.splice(..0, settings.get("SlurmctldAddr").map(str::to_owned));
    Ok(hosts.into_iter().map(|host| Endpoint { host, port }).collect())
}

/// Reads `--conf-server`: a list of `host[:port]`, with an IPv6 address in brackets. The first port serves for all.
pub fn conf_servers(list: &str) -> anyhow::Result<Vec<Endpoint>> {
    let (mut servers, mut first_port) = (Vec::new(), None);
    for item in list.split(',').map(str::trim) {
        let (host, port) = match item.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            Some((host, rest)) => (host, rest.strip_prefix(':')),
            None => item.split_once(':').map_or((item, None), |(host, port)| (host, Some(port))),
        };
        let port = port.map(str::parse).transpose().ok().filter(|_| !host.is_empty());
        let port = port.with_context(|| {
            format!("{item:?} is not HOST or HOST:PORT; write an IPv6 address in brackets")
        })?;
        let first = *first_port.get_or_insert(port.unwrap_or(6817));
        servers.push(Endpoint { host: host.to_owned(), port: port.unwrap_or(first) });
    }
    Ok(servers)
}

pub fn listening(settings: &Line, own: &Endpoint) -> Endpoint {
    let has = |word| settings.has_word("CommunicationParameters", word);
    let host = match (has("NoInAddrAny"), has("EnableIPv6")) {
        (true, _) => &own.host,
        (_, true) => "::",
        _ => "0.0.0.0",
    };
    Endpoint { host: host.to_owned(), port: own.port }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_a_list_of_configuration_servers() {
        let read = |list| {
            conf_servers(list)
                .ok()
                .map(|all| Vec::from_iter(all.iter().map(Endpoint::to_string)).join(" "))
        };
        assert_eq!(read("a").unwrap(), "a:6817");
        assert_eq!(read("[fd00::1]:7, b,c:8").unwrap(), "fd00::1:7 b:7 c:8");
        assert_eq!(["", "a,", "a:b", "fd00::1"].map(read), [const { None }; 4]);
    }
}
