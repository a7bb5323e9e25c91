//! Messages that are forged, replayed, expired, cut short or too long start nothing.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use k12::{CustomRefKt128, ExtendableOutput, Update};
use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGSTOP, SIGTERM};

use crate::harness::{Background, Cluster, Layout, RunExt, Slurm, TIMEOUT, assert_has, until};

tests![
    only_a_fresh_token_of_the_right_user_is_obeyed,
    a_launch_that_slurmctld_gives_up_runs_only_as_its_next_attempt,
    a_step_credential_is_good_once_and_as_signed,
    under_auth_slurm_no_token_passes_for_another,
    only_a_steps_owner_reaches_its_pmi,
    a_credential_of_sbcast_is_its_owners_alone,
];

const NODE: &str = "127.0.0.1:7001";
const PING: u16 = 1008;
const BATCH: u16 = 4005;
const FOR_STEP: u16 = 5029;
const LAUNCH: u16 = 6001;
const FILE_BLOCK: u16 = 6014;

fn counted(bytes: &[u8]) -> Vec<u8> {
    [&u32::try_from(bytes.len()).unwrap().to_be_bytes(), bytes].concat()
}

fn number(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes(bytes[at..at + 4].try_into().unwrap())
}

fn digest(kind: u16, body: &[u8]) -> [u8; 33] {
    let mut payload = [2; 33];
    CustomRefKt128::new_customized(&kind.to_be_bytes())
        .chain(body)
        .finalize_xof_into(&mut payload[1..]);
    payload
}

/// `signer` is a user, and then any options for `munge`.
fn token(cluster: &Cluster, signer: &str, kind: u16, body: &[u8]) -> String {
    let payload = digest(kind, body);
    let (user, options) = signer.split_once(' ').unwrap_or((signer, ""));
    cluster.enter(user, &format!("munge {options}")).feed(&payload).ok()
}

fn frame(kind: u16, token: Option<&str>, body: &[u8]) -> Vec<u8> {
    let start = [0x2a, 0, 0, if token.is_some() { 0 } else { 0x40 }];
    let token = token.map(|token| {
        let plugin: u32 = if token.starts_with("MUNGE:") { 101 } else { 103 };
        [&plugin.to_be_bytes()[..], &counted(format!("{token}\0").as_bytes())].concat()
    });
    counted(
        &[
            &start[..],
            &kind.to_be_bytes(),
            &counted(body)[..4],
            &[0; 6],
            &token.unwrap_or_default(),
            body,
        ]
        .concat(),
    )
}

fn signed(cluster: &Cluster, signer: &str, kind: u16, body: &[u8]) -> Vec<u8> {
    frame(kind, Some(&token(cluster, signer, kind, body)), body)
}

/// The reply's code, or for a reply without one its type.
fn send(cluster: &Cluster, bytes: &[u8]) -> u32 {
    let mut stream = cluster.on_network(|| TcpStream::connect(NODE).unwrap());
    stream.write_all(bytes).and_then(|()| stream.shutdown(Shutdown::Write)).unwrap();
    let (kind, body) = receive(&mut stream);
    if kind > 8000 { number(&body, 0) } else { kind.into() }
}

fn receive(stream: &mut TcpStream) -> (u16, Vec<u8>) {
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    let mut length = [0; 4];
    stream.read_exact(&mut length).unwrap();
    let mut bytes = vec![0; number(&length, 0) as usize];
    stream.read_exact(&mut bytes).unwrap();
    (
        u16::from_be_bytes([bytes[4], bytes[5]]),
        bytes[bytes.len() - number(&bytes, 6) as usize..].to_vec(),
    )
}

/// A real message that the node never got. Its sender waits for an answer for as long as this lives.
struct Intercepted {
    body: Vec<u8>,
    _sender: (Background, TcpStream),
}

fn intercept<const N: usize>(
    cluster: &mut Cluster,
    kind: u16,
    lines: [&str; N],
) -> [Intercepted; N] {
    cluster.stop("n1", SIGTERM);
    let listener = cluster.on_network(|| TcpListener::bind(NODE).unwrap());
    let all = lines.map(|line| {
        let sender = cluster.enter("alice", &format!("exec {line} 2> /dev/null")).background();
        loop {
            let mut stream = listener.accept().unwrap().0;
            let (found, body) = receive(&mut stream);
            if found == kind {
                return Intercepted { body, _sender: (sender, stream) };
            }
        }
    });
    drop(listener);
    cluster.start_node("n1");
    all
}

fn patient_cluster() -> Cluster {
    Cluster::with(&patient_layout())
}

/// The frames of these tests are in protocol 42.
fn patient_layout() -> Layout<'static> {
    Layout { slurm_conf: "MessageTimeout=100", release: Some(Slurm::V24_11), ..Layout::default() }
}

fn replace(bytes: &[u8], old: &[u8], new: &[u8]) -> Vec<u8> {
    let at = bytes.windows(old.len()).position(|window| window == old).unwrap();
    [&bytes[..at], new, &bytes[at + old.len()..]].concat()
}

fn only_a_fresh_token_of_the_right_user_is_obeyed() {
    let mut cluster = patient_cluster();
    let [Intercepted { body, .. }] =
        &intercept(&mut cluster, BATCH, ["sbatch --wrap 'echo a >> ran'"]);
    let expired = signed(&cluster, "slurm --ttl 1", BATCH, body);
    let good = || token(&cluster, "slurm", BATCH, body);
    let mut damaged = good();
    damaged.replace_range(40..44, "AAAA");
    let mut newer = signed(&cluster, "slurm", BATCH, body);
    newer[4] = 46;
    let whole = signed(&cluster, "slurm", BATCH, body);
    std::thread::sleep(std::time::Duration::from_secs(3));
    let cases = [
        ("no token", frame(BATCH, None, body), 1007),
        ("a damaged token", frame(BATCH, Some(&damaged), body), 1007),
        ("an expired token", expired, 1007),
        (
            "a token for another body",
            frame(BATCH, Some(&good()), &replace(body, b"echo a", b"echo b")),
            1007,
        ),
        (
            "a token for another type",
            frame(BATCH, Some(&token(&cluster, "slurm", PING, body)), body),
            1007,
        ),
        ("a token that binds nothing", frame(BATCH, Some(&cluster.root("munge -n")), body), 1007),
        ("the owner's token", signed(&cluster, "alice", BATCH, body), 2010),
        ("a later protocol", newer, 1005),
        ("half a frame", whole[..whole.len() / 2].to_vec(), 22),
        ("half a body", signed(&cluster, "slurm", BATCH, &body[..body.len() / 2]), 22),
        (
            "a vast count",
            signed(&cluster, "slurm", BATCH, &[&body[..8], &[0x7f; 4], &body[12..]].concat()),
            22,
        ),
        ("a vast length", (1u32 << 30).to_be_bytes().to_vec(), 22),
    ];
    for (what, bytes, code) in cases {
        assert_eq!(send(&cluster, &bytes), code, "{what}");
    }
    assert_has(cluster.log("n1"), "it is in Slurm's protocol 46, and this release speaks 42 to 45");
    assert!(!cluster.log("n1").contains("assigned"));

    // Silent connections give way, and keep nobody out.
    let silent: Vec<_> =
        cluster.on_network(|| (0..400).map(|_| TcpStream::connect(NODE).unwrap()).collect());
    assert_eq!(send(&cluster, &signed(&cluster, "root", PING, &[])), 1016);
    assert_eq!(number(&receive(&mut silent.into_iter().next().unwrap()).1, 0), 11);

    assert_eq!([send(&cluster, &whole), send(&cluster, &whole)], [0, 1007]);
    assert_eq!(cluster.ending(1), "COMPLETED 0:0");
    cluster.stop("n1", SIGKILL);
    cluster.start_node("n1");
    assert_eq!(
        [send(&cluster, &whole), send(&cluster, &signed(&cluster, "slurm", BATCH, body))],
        [1007, 4008]
    );
    assert_eq!(cluster.fixture.file("ran"), "a");
}

fn a_launch_that_slurmctld_gives_up_runs_only_as_its_next_attempt() {
    let mut cluster = patient_cluster();
    let line = "sbatch --no-requeue --wrap 'echo ran $SLURM_RESTART_COUNT >> runs'";
    let [launch] = intercept(&mut cluster, BATCH, [line]);
    // The node gets to the launch only after its sender has hung up.
    let bytes = signed(&cluster, "slurm", BATCH, &launch.body);
    cluster.signal("n1", SIGSTOP);
    cluster.on_network(|| TcpStream::connect(NODE).unwrap()).write_all(&bytes).unwrap();
    cluster.signal("n1", SIGCONT);
    until("the job has started", || cluster.log("n1").contains("started job=1 "));
    // This one's script would have started second.
    cluster.assert_completes(cluster.sbatch("bob", "", "echo later"), "later");
    drop(launch);
    cluster.await_state(1, "PENDING");
    // Within the second of its end, its credential would be revoked.
    cluster.root("sleep 1; scontrol update job=1 StartTime=now");
    assert_eq!(cluster.ending(1), "COMPLETED 0:0");
    assert_eq!(cluster.fixture.file("runs"), "ran 1");
}

fn a_step_credential_is_good_once_and_as_signed() {
    let mut cluster = patient_cluster();
    (0..3).for_each(|_| drop(cluster.alice("salloc --no-shell").ok()));
    let lines = [1, 2, 3].map(|job| format!("srun --jobid {job} sh -c 'id -un >> ran; sleep 600'"));
    let [used, revoked, stale] =
        &intercept(&mut cluster, LAUNCH, lines.each_ref().map(String::as_str));
    let launch =
        |cluster: &Cluster, user, body: &[u8]| send(cluster, &signed(cluster, user, LAUNCH, body));

    let (alice, bob) =
        ([1001u32; 2].map(u32::to_be_bytes).concat(), [1002u32; 2].map(u32::to_be_bytes).concat());
    let as_bob = replace(&used.body, &alice, &bob);
    // Bob signs his own version of the credential, which starts 20 bytes before the uid.
    let start = as_bob.windows(8).position(|window| window == bob).unwrap() - 20;
    let end = as_bob.windows(6).position(|window| window == b"MUNGE:").unwrap() - 4;
    let signature = cluster.enter("bob", "munge").feed(&as_bob[start..end]).ok() + "\0";
    let self_signed = [
        &as_bob[..end],
        &counted(signature.as_bytes()),
        &as_bob[end + 4 + number(&as_bob, end) as usize..],
    ]
    .concat();
    let another_job = [&used.body[..8], &2u32.to_be_bytes(), &used.body[12..]].concat();
    assert_eq!(
        [launch(&cluster, "bob", &as_bob), launch(&cluster, "bob", &self_signed)],
        [4004, 4004]
    );
    assert_eq!(
        [launch(&cluster, "bob", &used.body), launch(&cluster, "alice", &another_job)],
        [2010, 4004]
    );
    // The controller made the signature, but it earns a request nothing.
    let theirs = &used.body[end + 4..end + 3 + number(&used.body, end) as usize];
    assert_eq!(send(&cluster, &frame(PING, Some(str::from_utf8(theirs).unwrap()), &[])), 1007);
    assert_has(cluster.log("n1"), "its token is not for a message");
    assert!(!cluster.log("n1").contains("assigned"));

    assert_eq!(
        [launch(&cluster, "alice", &used.body), launch(&cluster, "alice", &used.body)],
        [0, 4009]
    );
    until("it runs", || cluster.fixture.file("ran") == "alice");
    let kill = [&used.body[..20], &[0, 0, 0, 9]].concat();
    assert_eq!(
        [6004, 6006].map(|kind| send(&cluster, &signed(&cluster, "bob", kind, &kill))),
        [2010; 2]
    );
    assert_eq!(send(&cluster, &signed(&cluster, "bob", 5019, &used.body[..20])), 2010);
    assert_eq!(send(&cluster, &signed(&cluster, "alice", 6004, &kill)), 0);
    until("the step is gone", || cluster.root("squeue -h -s -j 1").is_empty());
    cluster.alice("scancel 2").ok();
    cluster.ending(2);

    cluster.stop("n1", SIGKILL);
    cluster.start_node("n1");
    assert_eq!(
        [launch(&cluster, "alice", &used.body), launch(&cluster, "alice", &revoked.body)],
        [4009, 4008]
    );
    cluster.root("echo -e '\\nAuthInfo=cred_expire=1' >> /etc/slurm/slurm.conf; sleep 2");
    cluster.stop("n1", SIGTERM);
    cluster.start_node("n1");
    assert_eq!(launch(&cluster, "alice", &stale.body), 4007);
    assert_eq!(cluster.fixture.file("ran"), "alice");
}

/// Makes a token of the payload on stdin: through the sack socket, or as root with the key and these claims.
const SIGN: &str = r#"
import base64, hmac, json, socket, struct, sys, time
payload = sys.stdin.buffer.read()
if sys.argv[1] == "sack":
    sack = socket.socket(socket.AF_UNIX)
    sack.connect("/run/slurm/sack.socket")
    sack.sendall(struct.pack("!HIIII", 42 << 8, len(payload) + 16, 64001, 0, len(payload)) + payload)
    print(sack.makefile("rb").read()[4:-1].decode())
    sys.exit()
now = int(time.time())
claims = dict(iat=now, exp=now + 60, ver=42 << 8, context="auth", uid=1001, gid=1001, ruid=0, host="ctl")
claims |= dict(payload=base64.b64encode(payload).decode()) | json.loads(sys.argv[1])
key = claims.pop("key", "").encode() or open("/etc/slurm/slurm.key", "rb").read()
algorithm = claims.pop("alg", "HS256")
text = lambda data: base64.urlsafe_b64encode(data).rstrip(b"=").decode()
signed = ".".join(text(json.dumps(part).encode()) for part in [dict(alg=algorithm, typ="JWT"), claims])
print(signed + "." + text(b"" if algorithm == "none" else hmac.digest(key, signed.encode(), "sha" + algorithm[2:])))
"#;

fn under_auth_slurm_no_token_passes_for_another() {
    let mut cluster = Cluster::with(&Layout { has_key: true, ..patient_layout() });
    cluster.write("/tmp/sign.py", SIGN);
    cluster.alice("salloc --no-shell").ok();
    let [Intercepted { body, .. }] =
        &intercept(&mut cluster, LAUNCH, ["srun --jobid 1 sh -c 'id -un >> ran; sleep 600'"]);
    let sign = |user, how: &str, payload: &[u8]| {
        cluster.enter(user, &format!("python3 /tmp/sign.py '{how}'")).feed(payload).ok()
    };
    let launch = |user, how, body: &[u8]| {
        send(&cluster, &frame(LAUNCH, Some(&sign(user, how, &digest(LAUNCH, body))), body))
    };
    for claims in [
        r#"{"key": "guessed"}"#,
        r#"{"alg": "none"}"#,
        r#"{"alg": "HS512"}"#,
        r#"{"exp": 1}"#,
        r#"{"ruid": 1002}"#,
        r#"{"context": "launch"}"#,
        r#"{"context": "net"}"#,
    ] {
        assert_eq!(launch("root", claims, body), 1007, "{claims}");
    }
    // The sack socket signs whatever a user likes, but only as that user, and never as a credential.
    let start = body.windows(3).position(|window| window == b"eyJ").unwrap();
    let credential = &body[start..start + number(body, start - 4) as usize];
    let decode = "python3 -c 'import sys, json, base64; claims = json.loads(base64.urlsafe_b64decode(input().split(\".\")[1] + \"==\"))
open(\"payload\", \"wb\").write(base64.b64decode(claims[\"payload\"]))'";
    cluster.enter("alice", decode).feed(&credential[..credential.len() - 1]).ok();
    let own =
        sign("alice", "sack", &std::fs::read(cluster.fixture.work.join("payload")).unwrap()) + "\0";
    let self_made = replace(body, &counted(credential), &counted(own.as_bytes()));
    assert_eq!([launch("alice", "sack", &self_made), launch("bob", "sack", body)], [4004, 2010]);
    let as_request =
        frame(PING, Some(str::from_utf8(&credential[..credential.len() - 1]).unwrap()), &[]);
    assert_eq!(send(&cluster, &as_request), 1007);
    assert!(!cluster.log("n1").contains("assigned"));

    let whole = frame(LAUNCH, Some(&sign("root", "{}", &digest(LAUNCH, body))), body);
    assert_eq!(
        [send(&cluster, &whole), send(&cluster, &whole), launch("alice", "sack", body)],
        [0, 4009, 4009]
    );
    until("it runs", || cluster.fixture.file("ran") == "alice");
}

fn only_a_steps_owner_reaches_its_pmi() {
    let cluster = patient_cluster();
    let pass = |user, path: &str, data: &[u8]| {
        let data = counted(data);
        let body = [&counted(format!("{path}\0").as_bytes())[..], &data[..4], &data].concat();
        send(&cluster, &signed(&cluster, user, FOR_STEP, &body))
    };
    let kinds: [(_, _, &[u8]); 2] = [
        ("pmi2", "/spool/sock.pmi2", &[0, 1, 0, 0, 0, 1]),
        ("pmix", "/dev/null/jobfence-pmix", &[0]),
    ];
    for (kind, path, data) in kinds {
        let step = format!("srun --mpi={kind} sh -c 'echo ready; exec sleep 600'");
        let id = cluster.sbatch("alice", "", &step);
        cluster.await_output(id, "ready");
        let socket = format!("{path}.{id}.0");
        assert_eq!([pass("bob", &socket, data), pass("alice", &socket, data)], [2010, 0]);
    }
    assert_ne!(pass("alice", "/run/munge/munge.socket.2", &[0]), 0);
}

fn a_credential_of_sbcast_is_its_owners_alone() {
    let mut cluster = patient_cluster();
    let id = cluster.occupy("alice", "", "echo content > file", "");
    let line = format!("sbcast -j {id} file /home/alice/copy");
    let [Intercepted { body, .. }] = &intercept(&mut cluster, FILE_BLOCK, [&line]);
    let as_bobs = |body: &[u8]| {
        let mut body = body.to_vec();
        // The uid and gid of the block, and then those of its credential.
        for _ in 0..4 {
            body = replace(&body, &1001u32.to_be_bytes(), &1002u32.to_be_bytes());
        }
        body
    };
    for stolen in [body.clone(), as_bobs(body)] {
        assert_ne!(send(&cluster, &signed(&cluster, "bob", FILE_BLOCK, &stolen)), 0);
    }
    let elsewhere = replace(body, b"/home/alice/copy", b"/etc/slurm/a.txt");
    let code = send(&cluster, &signed(&cluster, "alice", FILE_BLOCK, &elsewhere));
    assert_eq!(code, libc::EACCES.cast_unsigned());
    assert_eq!(cluster.root("ls /home/alice"), "");
    assert_eq!(send(&cluster, &signed(&cluster, "alice", FILE_BLOCK, body)), 0);
    assert_eq!(cluster.root("cat /home/alice/copy"), "content");
}
