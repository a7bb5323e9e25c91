//! The TLS listener, with curl as its client.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;

use nix::sys::signal::Signal::SIGTERM;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use serde_json::{Value, json};

use super::remote::{Remote, make_client};
use crate::harness::User::{Alice, Bob, Root};
use crate::harness::{Background, Fixture, Report, RunExt, TIMEOUT, assert_has, until};

tests![
    a_client_reaches_its_users_jobs_only,
    a_client_names_its_user_and_is_never_an_admin,
    no_name_gives_a_client_root,
    only_a_listed_certificate_within_its_dates_gets_in,
    a_certificate_is_worth_nothing_without_its_key,
    a_connection_ends_with_its_certificate,
    silent_connections_lock_nobody_out,
    each_client_has_limits_of_its_own,
    unfit_files_stop_the_daemon_and_doctor_says_why,
];

/// `planner` acts for Alice and Bob, and `solo` for Alice.
fn listening(more: &str) -> (Fixture, Remote) {
    let mut fixture = Fixture::without_daemon();
    let remote = Remote::prepare(&fixture);
    let solo = make_client(&fixture, "solo", &[&Alice.name()]);
    fixture.configure(&format!("{more}\n{}{solo}", remote.config()));
    fixture.start_daemon();
    (fixture, remote)
}

fn spec(fixture: &Fixture, user: Option<&str>, line: &str) -> String {
    let command = ["sh", "-c", line];
    json!({"command": command, "user": user, "chdir": fixture.work, "cpus": 0.1, "mem": "32M"})
        .to_string()
}

fn follow(fixture: &Fixture, remote: &Remote, client: &str) -> Background {
    let stream = remote.curl(fixture, client, "/v1/events").background();
    while !stream.line().starts_with("id:") {}
    stream
}

#[track_caller]
fn assert_refused((status, answer): (u16, Value), expected: u16, message: &str) {
    assert_eq!(status, expected, "{answer}");
    assert_has(answer.text("/error/message"), message);
}

fn doctor(fixture: &Fixture) -> String {
    fixture.sh(Root, "jobfence doctor --config ../config.toml").out
}

/// Signs the client's certificate again, for a span in `date`'s words.
fn redate(fixture: &Fixture, name: &str, from: &str, to: &str) {
    let script = format!(
        "set -e; : > index; echo 01 > serial
        printf '[own]\\ndatabase=index\\nserial=serial\\nnew_certs_dir=.\\npolicy=any\\nx509_extensions=v3
            [any]\\ncommonName=supplied\\n[v3]\\nbasicConstraints=CA:FALSE\\n' > ca.conf
        openssl req -new -key ../{name}.key -subj /CN={name} -out request
        openssl ca -batch -notext -config ca.conf -name own -md default -selfsign -keyfile ../{name}.key -in request \
            -startdate $(date -ud '{from}' +%y%m%d%H%M%SZ) -enddate $(date -ud '{to}' +%y%m%d%H%M%SZ) -out ../{name}.crt"
    );
    fixture.sh(Root, &script).ok();
}

fn a_client_reaches_its_users_jobs_only() {
    let mut fixture = Fixture::with_gpus_only("");
    let remote = Remote::prepare(&fixture);
    fixture.configure(&(remote.config() + &make_client(&fixture, "solo", &[&Alice.name()])));
    fixture.start_daemon();
    let call = |line: &str, body: &str| remote.call(&fixture, "solo", line, body);
    let stream = follow(&fixture, &remote, "solo");
    let foreign = fixture.hold_gpu(Bob, "--gpus 1 --name hush", 1);
    let own = fixture.occupy(Alice, "--cpus 1 --mem 32M");

    let event = loop {
        if let Some(data) = stream.line().strip_prefix("data:") {
            break data.parse::<Value>().unwrap();
        }
    };
    assert_eq!(event["job"]["id"], own);
    let (_, document) = call("GET /v1/openapi.json", "");
    for (path, methods) in document["paths"].as_object().unwrap() {
        for method in methods.as_object().unwrap().keys().filter(|_| path.contains("{id}")) {
            let path = path.replace("{id}", &foreign.to_string());
            assert_refused(
                call(&format!("{} {path}", method.to_uppercase()), "{}"),
                403,
                "belongs",
            );
        }
    }
    let both = json!({"ids": [own, foreign]}).to_string();
    assert_refused(call("POST /v1/cancel", &both), 403, "belongs");
    for line in ["GET /v1/jobs", "GET /v1/jobs?all=true", "GET /v1/reports", "GET /v1/gpus"] {
        assert!(!call(line, "").1.to_string().contains("hush"), "{line}");
        assert_has(remote.call(&fixture, "planner", line, "").1.to_string(), "hush");
    }
    assert_has(call("GET /v1/gpus", "").1.to_string(), "allocated");
    assert_eq!(call("GET /v1/jobs", "").1["jobs"][0]["id"], own);

    assert_eq!(call(&format!("POST /v1/jobs/{own}/cancel"), "").0, 200);
    fixture.wait(own).assert_ended("CANCELLED", "cancelled by the remote client solo");
    fixture.release(foreign);

    let held = [Alice, Bob].map(|user| (user, fixture.submit(user, "--hold true")));
    let both = json!({"ids": held.map(|(_, id)| id)}).to_string();
    remote.curl(&fixture, "planner", "/v1/cancel").args(["--fail", "-d", &both]).run().ok();
    for (user, id) in held {
        let job = fixture.wait(id);
        job.assert_ended("CANCELLED", "cancelled by the remote client planner");
        assert_eq!(job["cancelled_by"], user.account().uid.as_raw());
    }
}

fn a_client_names_its_user_and_is_never_an_admin() {
    let (fixture, remote) = listening("");
    let submit = |client, user| {
        remote.call(&fixture, client, "POST /v1/jobs", &spec(&fixture, user, "id -u; id -G"))
    };
    let bobs_number = Bob.account().uid.to_string();
    for (client, named, user) in [("solo", None, Alice), ("planner", Some(&*bobs_number), Bob)] {
        let (status, job) = submit(client, named);
        assert_eq!(status, 201, "{job}");
        let id = job["id"].as_u64().unwrap();
        fixture.wait(id).assert_ended("COMPLETED", "code 0");
        assert_eq!(fixture.output(id), format!("{}\n{}", user.account().uid, user.account().gid));
    }
    assert_refused(submit("planner", None), 400, "has several users; name one of");
    for user in ["root", "0", &bobs_number, "no-such-user"] {
        assert_refused(submit("solo", Some(user)), 403, "may not act for");
    }

    let call = |line: &str, body: &str| remote.call(&fixture, "solo", line, body);
    for path in ["node/drain", "node/resume", "gpus/mig", "gpus/restore", "adopt"] {
        assert_refused(call(&format!("POST /v1/{path}"), "{}"), 403, "only root");
    }
    let id = fixture.occupy(Alice, "--time 1h");
    assert_refused(call(&format!("PATCH /v1/jobs/{id}"), r#"{"time": "2h"}"#), 409, "root");
    assert_refused(call("POST /v1/jobs", r#"{"command": ["true"], "nice": -1}"#), 400, "root");
    for action in ["attach", "steps"] {
        assert_refused(call(&format!("POST /v1/jobs/{id}/{action}"), "{}"), 403, "Unix socket");
    }
    let attached = r#"{"command": ["true"], "attach": true}"#;
    assert_refused(call("POST /v1/jobs", attached), 403, "Unix socket");
}

fn no_name_gives_a_client_root() {
    let mut fixture = Fixture::without_daemon();
    let remote = Remote::prepare(&fixture);
    fixture.configure(&(remote.config() + &make_client(&fixture, "bold", &["0"])));
    fixture.sh(Root, "jobfence daemon --config ../config.toml").fails(1, "never acts for root");

    let cases = [
        ("toor", 403, "who is root"),
        ("operator", 403, "in root's group"),
        ("gone", 503, "the name service does not know"),
    ];
    let clients = cases.map(|(user, ..)| make_client(&fixture, user, &[&Alice.name(), user]));
    fixture.configure(&(remote.config() + &clients.concat()));
    // Only the daemon and `doctor` see these accounts.
    fixture
        .sh(Root, "printf 'toor:x:0:7::/:\\noperator:x:4711:0::/:\\n' | cat /etc/passwd - > passwd")
        .ok();
    fixture.install("work/enter", "#!/bin/sh\nmount --bind passwd /etc/passwd && exec \"$@\"\n");
    fixture.wrapper = "unshare --mount ./enter";
    fixture.start_daemon();
    let line = format!("{} jobfence doctor --config ../config.toml", fixture.wrapper);
    let diagnosis = fixture.sh(Root, &line).out;
    for (user, status, why) in cases {
        let answer =
            remote.call(&fixture, user, "POST /v1/jobs", &spec(&fixture, Some(user), "true"));
        assert_refused(answer, status, why);
        assert_has(&diagnosis, why);
    }
    assert_eq!(remote.call(&fixture, "planner", "GET /v1/jobs?all=true", "").1["jobs"], json!([]));
}

fn only_a_listed_certificate_within_its_dates_gets_in() {
    let mut fixture = Fixture::without_daemon();
    let remote = Remote::prepare(&fixture);
    let clients = ["late", "early"].map(|name| make_client(&fixture, name, &[&Alice.name()]));
    redate(&fixture, "late", "2 days ago", "yesterday");
    redate(&fixture, "early", "tomorrow", "1 year");
    // It has the name of a listed one, and that one's signature.
    let forge = "cd .. && openssl req -x509 -newkey ed25519 -nodes -subj /CN=planner \
        -CA planner.crt -CAkey planner.key -keyout stranger.key -out stranger.crt";
    fixture.sh(Root, forge).ok();
    fixture.configure(&(remote.config() + &clients.concat()));
    fixture.start_daemon();

    let address = remote.address;
    let attempts = [
        (remote.curl(&fixture, "late", "/v1/node"), "its certificate has expired"),
        (remote.curl(&fixture, "early", "/v1/node"), "its certificate is not valid yet"),
        (remote.curl(&fixture, "stranger", "/v1/node"), "not among api.tls.clients"),
        (
            fixture.shell(Root, &format!("curl -s --cacert ../node.crt https://{address}/v1/node")),
            "it showed no certificate",
        ),
        (
            fixture.shell(Root, &format!("curl -s http://{address}/v1/node")),
            "does not speak TLS 1.3",
        ),
    ];
    for (mut attempt, cause) in attempts {
        let ran = attempt.run();
        assert!(!ran.status.success() && ran.out.is_empty(), "{ran:#?}");
        until(&format!("the log says that {cause}"), || fixture.log().contains(cause));
    }
    assert_eq!(remote.call(&fixture, "planner", "GET /v1/node", "").0, 200);
    let diagnosis = doctor(&fixture);
    assert_has(&diagnosis, "the certificate of client late expired at");
    assert_has(&diagnosis, "the certificate of client early is not valid before");
}

/// OpenSSL will not sign with the wrong key, so this client is rustls.
fn a_certificate_is_worth_nothing_without_its_key() {
    let (fixture, remote) = listening("");
    let certificate = |name| CertificateDer::from_pem_file(fixture.beside(name)).unwrap();
    let ask_as_planner_with = |key| {
        #[expect(deprecated, reason = "the daemon too has only the `ring` provider")]
        let config = ClientConfig::builder();
        let key = PrivateKeyDer::from_pem_file(fixture.beside(key)).unwrap();
        let key = config.crypto_provider().key_provider.load_private_key(key).unwrap();
        let shown =
            SingleCertAndKey::from(CertifiedKey::new(vec![certificate("planner.crt")], key));
        let mut roots = RootCertStore::empty();
        roots.add(certificate("node.crt")).unwrap();
        let config =
            config.with_root_certificates(roots).with_client_cert_resolver(Arc::new(shown));
        let client = ClientConnection::new(Arc::new(config), remote.address.ip().into()).unwrap();
        let mut stream = StreamOwned::new(client, TcpStream::connect(remote.address).unwrap());
        stream.write_all(b"GET /v1/node HTTP/1.0\r\n\r\n")?;
        std::io::read_to_string(stream)
    };
    assert_has(ask_as_planner_with("planner.key").unwrap(), "200 OK");
    assert!(ask_as_planner_with("solo.key").is_err());
    until("the log says why", || fixture.log().contains("it lacks its certificate's key"));
}

fn a_connection_ends_with_its_certificate() {
    let mut fixture = Fixture::without_daemon();
    let remote = Remote::prepare(&fixture);
    fixture.configure(&remote.config());
    // A slow host may miss the certificate's whole life, and is then given a longer one.
    for seconds in [4, 16, 64] {
        redate(&fixture, "planner", "yesterday", &format!("{seconds} seconds"));
        fixture.start_daemon();
        let stream = remote.curl(&fixture, "planner", "/v1/events").background();
        if stream.next_line().is_some() {
            until("the daemon hangs up", || fixture.log().contains("hung up on client planner"));
            while stream.next_line().is_some() {}
            return;
        }
        fixture.stop_daemon(SIGTERM);
    }
    panic!("no stream began");
}

fn silent_connections_lock_nobody_out() {
    let mut fixture = Fixture::without_daemon();
    let remote = Remote::prepare(&fixture);
    fixture.configure(&remote.config());
    fixture.start_daemon_after("ulimit -n 150");
    let silent: Vec<_> = (0..400).map(|_| TcpStream::connect(remote.address).unwrap()).collect();
    assert_eq!(remote.call(&fixture, "planner", "GET /v1/node", "").0, 200);
    fixture.wait(fixture.submit(Alice, "true")).assert_ended("COMPLETED", "code 0");
    for mut stream in silent {
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        let ending = stream.read(&mut [0]).map_err(|error| error.kind());
        assert!(matches!(ending, Ok(0) | Err(ErrorKind::ConnectionReset)), "{ending:?}");
    }
    let log = fixture.log();
    assert_has(&log, "it gave way, since 64 were unfinished");
    assert_has(&log, "unlogged=");
    assert!(!log.contains("cannot accept") && log.matches("refused a TLS").count() < 200, "{log}");
}

fn each_client_has_limits_of_its_own() {
    let (fixture, remote) = listening("[api]\nrequests_per_second = 1\nconnections_per_user = 2");
    let streams = [(); 2].map(|()| follow(&fixture, &remote, "solo"));
    assert_refused(remote.call(&fixture, "solo", "GET /v1/node", ""), 429, "2 connections");
    let flood = remote.curl(&fixture, "planner", "/v1/node?[1-50]").run().ok();
    assert_has(&flood, "free_cpus");
    assert_has(&flood, "over the limit of 1 requests a second");
    fixture.sh(Alice, "jobfence node").ok();
    drop(streams);
    until("a connection is free", || remote.call(&fixture, "solo", "GET /v1/node", "").0 == 200);
}

fn unfit_files_stop_the_daemon_and_doctor_says_why() {
    let fixture = Fixture::without_daemon();
    let remote = Remote::prepare(&fixture);
    fixture.configure(&(remote.config() + &make_client(&fixture, "solo", &[&Alice.name()])));
    assert_has(doctor(&fixture), &format!("{} is for planner, solo", remote.address));
    fixture.sh(Root, "cp -a ../*.crt ../*.key .").ok();
    let cases = [
        ("chmod 640 node.key", "run `chmod 600` on it"),
        ("chmod 666 planner.crt", "run `chmod go-w` on it"),
        ("chown 1 node.crt", "belongs to uid 1"),
        ("rm solo.crt", "api.tls.clients[1].certificate"),
        ("rm solo.crt; mkfifo solo.crt", "not a regular file"),
        ("cp solo.key solo.crt", "holds no PEM certificate"),
        ("cp planner.crt solo.crt", "client planner has it too"),
        ("cp node.crt node.key", "holds no PEM key"),
        ("cp solo.key node.key", "must be the key of api.tls.certificate"),
    ];
    for (damage, message) in cases {
        fixture.sh(Root, &format!("cd ..; {damage}")).ok();
        fixture.sh(Root, "jobfence daemon --config ../config.toml").fails(1, message);
        let diagnosis = fixture.sh(Root, "jobfence doctor --config ../config.toml");
        assert!(!diagnosis.status.success() && diagnosis.out.contains(message), "{diagnosis:#?}");
        fixture.sh(Root, "cp -a --remove-destination *.crt *.key ..").ok();
    }
}
