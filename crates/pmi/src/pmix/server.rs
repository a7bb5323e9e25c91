//! The process that runs libpmix for a node's tasks, as their user and inside their job.
//!
//! The tasks get a port that is bound before they start. The first connection loads libpmix, which listens on a port
//! of its own, and each connection is then copied to that one.

use std::collections::BTreeMap;
use std::fs::DirBuilder;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use futures_util::StreamExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc;

use super::messages::{self, FromServer, Ticket, ToServer};
use crate::loopback::accept_own;
use jobfence_sys::{Pmix, PmixReply, PmixValue, Upcall};
use jobfence_types::{OsText, PmixWorld};

pub const DIRECTORY_VARIABLE: &str = "PMIX_SERVER_TMPDIR";
const SERVER_NAME: &str = "jobfence";
const OLDEST_VERSION: [u32; 2] = [4, 1];
const PACKAGES: &str = "install libpmix2t64 (Debian, Ubuntu; earlier libpmix2) or pmix (RPM)";
/// Every release of libpmix has these two modules, so a rank in a container may have another than the node's.
const SECURITY: &str = "native";
const STORAGE: &str = "hash";
/// A client's first message has a header, its security module's name, its credential's length, and a uid and gid.
const HEADER_BYTES: usize = 16;
const CREDENTIAL_START: &[u8] = b"native\0\0\0\0\x08";

/// Loads libpmix into this process. The error says what to install.
pub fn library_version() -> anyhow::Result<String> {
    load().map(|(_, version)| version)
}

fn load() -> anyhow::Result<(Pmix, String)> {
    let pmix = Pmix::load()
        .map_err(|error| anyhow::anyhow!("this node has no libpmix ({error}); {PACKAGES}"))?;
    let text = pmix.version()?;
    let version = text
        .split(' ')
        .find(|word| word.starts_with(|it: char| it.is_ascii_digit()))
        .unwrap_or_default();
    let numbers = Vec::from_iter(version.split('.').map_while(|part| part.parse::<u32>().ok()));
    let [major, minor] = OLDEST_VERSION;
    ensure!(
        numbers[..] >= OLDEST_VERSION[..],
        "this node has libpmix {version}; install {major}.{minor} or later"
    );
    Ok((pmix, version.to_owned()))
}

/// Succeeds if it exists.
pub fn make_directory(path: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        made => made,
    }
}

/// Where a step's tasks find its server.
pub struct Endpoint {
    listener: TcpListener,
    address: SocketAddr,
    directory: PathBuf,
}

enum Event {
    Upcall(Upcall),
    Message(FromServer),
}

impl Endpoint {
    pub fn bind(tmpdir: &Path) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let address = listener.local_addr()?;
        let since_epoch = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
        let directory =
            tmpdir.join(format!("pmix.{}.{}", address.port(), since_epoch.subsec_nanos()));
        Ok(Self { listener, address, directory })
    }

    /// What a rank's client library reads.
    pub fn variables_of(
        &self,
        world: &PmixWorld,
        rank: u32,
    ) -> Vec<(&'static str, Option<OsText>)> {
        let uri = format!("{SERVER_NAME}.0;tcp4://{}", self.address);
        let uris = [
            "PMIX_SERVER_URI2",
            "PMIX_SERVER_URI21",
            "PMIX_SERVER_URI3",
            "PMIX_SERVER_URI4",
            "PMIX_SERVER_URI41",
        ];
        let texts = [
            ("PMIX_NAMESPACE", &*world.namespace),
            ("PMIX_RANK", &rank.to_string()),
            ("PMIX_HOSTNAME", world.name_of(world.own_node)),
            ("PMIX_SECURITY_MODE", SECURITY),
            ("PMIX_GDS_MODULE", STORAGE),
            ("PMIX_BFROP_BUFFER_TYPE", "PMIX_BFROP_BUFFER_NON_DESC"),
        ];
        let texts = texts
            .into_iter()
            .chain(uris.map(|name| (name, &*uri)))
            .map(|(name, text)| (name, Some(text.into())));
        let places = [DIRECTORY_VARIABLE, "PMIX_SYSTEM_TMPDIR"]
            .map(|name| (name, Some((&self.directory).into())));
        texts.chain(places).collect()
    }

    /// Serves until the relay closes its socket.
    pub fn serve(&self, world: &PmixWorld, relay: &UnixStream) -> anyhow::Result<()> {
        let settings = [
            ("HOME", self.directory.as_os_str()),
            ("PMIX_MCA_psec", SECURITY.as_ref()),
            ("PMIX_MCA_gds", STORAGE.as_ref()),
            // hwloc's plugins would load GPU drivers, and connect to X servers.
            ("HWLOC_PLUGINS_PATH", "/dev/null".as_ref()),
            // Reading every PCI device is slow, and each rank finds its devices by itself.
            ("HWLOC_COMPONENTS", "-linux:pci,-linux:io".as_ref()),
        ];
        jobfence_sys::set_own_variables(&settings)?;
        self.listener.set_nonblocking(true)?;
        relay.set_nonblocking(true)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let secret = [getrandom::u32()?, getrandom::u32()?];
        let (events, arrivals) = mpsc::unbounded_channel();
        let mut server = Server { endpoint: self, world, events, running: None, secret };
        let served = runtime.block_on(server.run(relay.try_clone()?, arrivals));
        // It need not exist, and goes with the job's `$TMPDIR` in any case.
        std::fs::remove_dir_all(&self.directory).unwrap_or_default();
        served
    }
}

impl AsFd for Endpoint {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}

struct Server<'a> {
    endpoint: &'a Endpoint,
    world: &'a PmixWorld,
    events: mpsc::UnboundedSender<Event>,
    /// With the address on which libpmix listens.
    running: Option<(Pmix, SocketAddr)>,
    /// The uid and gid that libpmix demands. It believes what a client claims, and anyone can reach its port, so they
    /// are random, and only we put them in.
    secret: [u32; 2],
}

impl Server<'_> {
    async fn run(
        &mut self,
        relay: UnixStream,
        mut events: mpsc::UnboundedReceiver<Event>,
    ) -> anyhow::Result<()> {
        let listener = tokio::net::TcpListener::from_std(self.endpoint.listener.try_clone()?)?;
        let (from_relay, mut to_relay) = tokio::net::UnixStream::from_std(relay)?.into_split();
        let mut requests = std::pin::pin!(messages::read_all(from_relay));
        let (mut replies, mut last_ticket) = (BTreeMap::<Ticket, PmixReply>::new(), 0);
        // A rank whose connection is closed runs alone, so those that cannot be served wait to be killed.
        let mut unserved = Vec::new();
        loop {
            let mut hold = |reply| {
                last_ticket += 1;
                replies.insert(last_ticket, reply);
                last_ticket
            };
            let message = tokio::select! {
                client = accept_own(&listener) => {
                    match self.connect().await {
                        Ok(library) => {
                            tokio::spawn(copy(client, library, self.secret));
                            continue;
                        }
                        Err(error) => {
                            unserved.push(client);
                            FromServer::Failed(format!("{error:#}"))
                        }
                    }
                }
                request = requests.next() => match request.transpose()? {
                    None => return Ok(()),
                    Some(ToServer::Reply { ticket, data }) => {
                        replies.remove(&ticket).context("a reply answers no request")?(data);
                        continue;
                    }
                    Some(ToServer::Fetch { rank, node, ticket }) => match self.fetch(rank, node, ticket) {
                        Ok(()) => continue,
                        Err(error) => FromServer::Failed(format!("{error:#}")),
                    },
                },
                Some(event) = events.recv() => match event {
                    Event::Message(message) => message,
                    Event::Upcall(Upcall::Connected { rank }) => FromServer::Connected { rank },
                    Event::Upcall(Upcall::Abort { rank, status }) => FromServer::Abort { rank, status },
                    Event::Upcall(Upcall::Finalized { rank, reply }) => FromServer::Finalized { rank, ticket: hold(reply) },
                    Event::Upcall(Upcall::Fetch { rank, reply }) => FromServer::Fetch { rank, ticket: hold(reply) },
                    Event::Upcall(Upcall::Fence { ranks, data, reply }) => FromServer::Fence { ranks, data, ticket: hold(reply) },
                },
            };
            if messages::write(&mut to_relay, message).await.is_err() {
                return Ok(());
            }
        }
    }

    async fn connect(&mut self) -> anyhow::Result<TcpStream> {
        let (_, address) = self.start()?;
        TcpStream::connect(*address).await.context("libpmix takes no connection")
    }

    fn fetch(&mut self, rank: u32, node: usize, ticket: Ticket) -> anyhow::Result<()> {
        let (events, namespace) = (self.events.clone(), &self.world.namespace);
        let reply = move |data: Option<_>| {
            // The receiver lives until this process exits.
            drop(events.send(Event::Message(FromServer::Fetched {
                node,
                ticket,
                data: data.unwrap_or_default(),
            })));
        };
        Ok(self.start()?.0.request_data(namespace, rank, Box::new(reply))?)
    }

    fn start(&mut self) -> anyhow::Result<&(Pmix, SocketAddr)> {
        let running = self.running.take().map_or_else(|| self.start_library(), Ok)?;
        Ok(self.running.insert(running))
    }

    fn start_library(&mut self) -> anyhow::Result<(Pmix, SocketAddr)> {
        use PmixValue::{Flag, Number, Rank, Text};
        let ((pmix, _), world, directory) = (load()?, self.world, &self.endpoint.directory);
        make_directory(directory)
            .with_context(|| format!("cannot make {}", directory.display()))?;
        let place = || Text(directory.to_string_lossy().into_owned());
        let settings = [
            ("pmix.srv.nspace", Text(SERVER_NAME.to_owned())),
            ("pmix.srv.rank", Rank(0)),
            ("pmix.hname", Text(world.name_of(world.own_node).to_owned())),
            ("pmix.srvr.tmpdir", place()),
            ("pmix.sys.tmpdir", place()),
        ];
        let events = self.events.clone();
        pmix.start(&settings, Box::new(move |upcall| drop(events.send(Event::Upcall(upcall)))))
            .context("libpmix does not start")?;
        let count = |number: usize| u32::try_from(number).map(Number);
        let ranks_of = |ranks: &[u32]| Vec::from_iter(ranks.iter().map(u32::to_string)).join(",");
        // libpmix works out each rank's node and local rank from the two maps.
        let facts = [
            ("pmix.jobid", Text(world.namespace.clone())),
            ("pmix.univ.size", count(world.size())?),
            ("pmix.job.size", count(world.size())?),
            ("pmix.max.size", count(world.size())?),
            ("pmix.job.napps", Number(1)),
            ("pmix.appnum", Number(0)),
            ("pmix.spawned", Flag(false)),
            ("pmix.tmpdir", place()),
            ("pmix.nsdir", place()),
            ("pmix.tdir.rmclean", Flag(true)),
            (
                "pmix.nmap",
                Text(Vec::from_iter(world.nodes.iter().map(|(name, _)| &**name)).join(",")),
            ),
            (
                "pmix.pmap",
                Text(
                    Vec::from_iter(world.nodes.iter().map(|(_, ranks)| ranks_of(ranks))).join(";"),
                ),
            ),
        ];
        pmix.register(&world.namespace, &facts, world.own_ranks(), self.secret)
            .context("libpmix does not take the step")?;
        let variables = pmix.variables(
            &world.namespace,
            *world.own_ranks().first().context("the node has no rank")?,
        )?;
        let address =
            variables.iter().find_map(|entry| entry.split_once(";tcp4://")?.1.parse().ok());
        Ok((pmix, address.context("libpmix listens on no IPv4 port")?))
    }
}

async fn copy(mut client: TcpStream, mut library: TcpStream, secret: [u32; 2]) -> io::Result<()> {
    client.set_nodelay(true)?;
    library.set_nodelay(true)?;
    let mut greeting = [0; HEADER_BYTES + CREDENTIAL_START.len() + 8];
    client.read_exact(&mut greeting).await?;
    let (start, ids) = greeting[HEADER_BYTES..].split_at_mut(CREDENTIAL_START.len());
    if start == CREDENTIAL_START {
        ids.copy_from_slice(secret.map(u32::to_ne_bytes).as_flattened());
    }
    library.write_all(&greeting).await?;
    tokio::io::copy_bidirectional(&mut client, &mut library).await.map(drop)
}
