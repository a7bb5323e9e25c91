//! Serves the slurmd port. Until the sender is authenticated, a connection has tight memory and time limits.

use std::collections::{BTreeMap, VecDeque};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot, watch};
use tokio::task::JoinSet;

use super::agent::Agent;
use super::link::Reply;
use super::lock::lock;
use super::port;
use super::refusal::Refusal;
use super::requests::Request;
use jobfence_slurm_proto::auth::{DecodedToken, Hash, Purpose};
use jobfence_slurm_proto::wire::numbers::code;
use jobfence_slurm_proto::wire::{Header, Relayed, Version};
use jobfence_types::Uid;

/// Enough for a header with a long list of nodes.
const MAX_HEAD: u32 = 64 << 10;
const USUAL_MESSAGE: usize = 4 << 10;
/// The longest messages are slurmctld's batch launches, which contain the script.
const MAX_BODY: u32 = 16 << 20;
/// Limits the total size of one user's concurrent requests.
const BYTES_PER_USER: u32 = 16 << 20;
/// For all of a user's requests, or one of slurmctld's. A launch is answered only after the Prolog, so a step should
/// not need a second round: at the default TreeWidth this is enough for 8,192 nodes.
const FORWARDS_AT_ONCE: usize = 512;
/// Beyond this, a new connection evicts the oldest unauthenticated one, so a flood cannot lock slurmctld out.
const MAX_UNAUTHENTICATED: usize = 256;

/// One user's requests: how many there may be, and how many bytes and forwarded copies they may have at once.
struct Budget {
    requests: Arc<Semaphore>,
    bytes: Arc<Semaphore>,
    forwards: Semaphore,
}

type Permit = (Arc<Budget>, [OwnedSemaphorePermit; 2]);

#[derive(Default)]
struct Limits {
    users: Mutex<BTreeMap<Uid, Arc<Budget>>>,
    /// The start of the current rate-limit window, and the number of refusals in it.
    complaints: Mutex<Option<(Instant, u32)>>,
}

impl Limits {
    /// A long request waits for its turn, since two `sbcast`s at once are over the budget.
    async fn charge(&self, uid: Uid, length: u32) -> Result<Permit, Refusal> {
        let budget = {
            let mut users = lock(&self.users);
            users.retain(|_, budget| Arc::strong_count(budget) > 1);
            let [requests, bytes] = [BYTES_PER_USER / MAX_HEAD, BYTES_PER_USER]
                .map(|count| Arc::new(Semaphore::new(count as usize)));
            users
                .entry(uid)
                .or_insert(Arc::new(Budget {
                    requests,
                    bytes,
                    forwards: Semaphore::new(FORWARDS_AT_ONCE),
                }))
                .clone()
        };
        let busy =
            || Refusal::new(code::TRY_AGAIN, format!("uid {uid} has too many requests under way"));
        let seat = budget.requests.clone().try_acquire_owned().map_err(|_| busy())?;
        let bytes = budget
            .bytes
            .clone()
            .acquire_many_owned(length.saturating_sub(MAX_HEAD))
            .await
            .map_err(|_| busy())?;
        Ok((budget, [seat, bytes]))
    }

    /// Logs a refusal. Rate-limited, since anyone who can reach the port can cause one.
    fn log_refusal(&self, peer: SocketAddr, reason: &str) {
        const MAX_PER_MINUTE: u32 = 100;
        let mut complaints = lock(&self.complaints);
        complaints.take_if(|(since, _)| since.elapsed().as_secs() >= 60);
        let (_, count) = complaints.get_or_insert_with(|| (Instant::now(), 0));
        *count = count.saturating_add(1);
        if *count <= MAX_PER_MINUTE {
            let more =
                if *count == MAX_PER_MINUTE { "; no more are logged this minute" } else { "" };
            tracing::warn!(%peer, ?reason, "refused a request{more}");
        }
    }
}

/// A write cannot tell: the first one to a closed connection succeeds.
fn is_peer_waiting(stream: &TcpStream) -> bool {
    let peeked = recv(stream.as_raw_fd(), &mut [0], MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT);
    matches!(peeked, Ok(1) | Err(Errno::EAGAIN))
}

impl Agent {
    /// Returns after a shutdown, once the requests already received are answered. `srun` retries a
    /// refused connection, but abandons its step if a connection breaks.
    pub async fn serve(self: &Arc<Self>, listener: TcpListener) -> anyhow::Result<()> {
        let (limits, mut unauthenticated_queue) =
            (Arc::new(Limits::default()), VecDeque::<oneshot::Sender<()>>::new());
        let mut conversations = JoinSet::new();
        let mut begin = |stream, peer: SocketAddr| {
            let (seat, evicted) = oneshot::channel();
            unauthenticated_queue.retain(|seat| !seat.is_closed());
            unauthenticated_queue.push_back(seat);
            unauthenticated_queue
                .drain(..unauthenticated_queue.len().saturating_sub(MAX_UNAUTHENTICATED));
            let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
            while conversations.try_join_next().is_some() {}
            conversations.spawn(self.clone().converse(stream, peer, limits.clone(), evicted));
        };
        loop {
            let accepted = tokio::select! {
                accepted = listener.accept() => accepted,
                () = self.shutdown.notified() => break,
            };
            match accepted {
                Ok((stream, peer)) => begin(stream, peer),
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
        for (stream, peer) in port::close(listener.into_std()?).await? {
            stream.set_nonblocking(true)?;
            begin(TcpStream::from_std(stream)?, peer);
        }
        while conversations.join_next().await.is_some() {}
        Ok(())
    }

    async fn converse(
        self: Arc<Self>,
        mut stream: TcpStream,
        peer: SocketAddr,
        limits: Arc<Limits>,
        evicted: oneshot::Receiver<()>,
    ) {
        let timeout = self.settings.site().message_timeout;
        let received =
            tokio::time::timeout(timeout, self.receive(&mut stream, peer, &limits, evicted)).await;
        let received =
            received.unwrap_or_else(|_| Err(Refusal::malformed("it did not arrive in time")));
        let version =
            received.as_ref().map_or(Version::OLDEST, |(request, _)| request.reply_version());
        let is_answered = received.as_ref().ok().map(|(request, _)| request.is_answered.clone());
        let (outcome, relayed) = match received {
            Ok((request, permit)) => {
                let own = Semaphore::new(FORWARDS_AT_ONCE);
                let turns = permit.as_ref().map_or(&own, |(budget, _)| &budget.forwards);
                tokio::join!(self.handle(&request), self.forward(&request, turns))
            }
            Err(refusal) => (Err(refusal), Vec::new()),
        };
        let reply = outcome.unwrap_or_else(|refusal| {
            limits.log_refusal(peer, &refusal.reason);
            Some(refusal.into_reply(version))
        });
        let Some(reply) = reply else { return };
        let is_answered = is_answered.filter(|it| !it.is_closed() && is_peer_waiting(&stream));
        let frame = frame(version, reply, relayed);
        // A peer that has gone asks again if it still needs the reply.
        let sent = tokio::time::timeout(timeout, stream.write_all(&frame)).await;
        if let Some(is_answered) = is_answered {
            is_answered.send_replace(matches!(sent, Ok(Ok(()))));
        }
    }

    async fn receive(
        &self,
        stream: &mut TcpStream,
        peer: SocketAddr,
        limits: &Limits,
        evicted: oneshot::Receiver<()>,
    ) -> Result<(Request, Option<Permit>), Refusal> {
        let (header, mut body, token) = tokio::select! {
            head = self.receive_head(stream) => head?,
            _ = evicted => return Err(Refusal::new(code::TRY_AGAIN, "too many connections are unauthenticated")),
        };
        // Check before reading the body: every srun user holds a slurmctld token, the credential's signature.
        if Hash::named_in(&token.payload).is_none() {
            return Err(Refusal::new(code::BAD_TOKEN, "its token is not for a message"));
        }
        if !lock(&self.tokens).is_fresh(&token, header.origin.0.is_some()) {
            return Err(Refusal::new(code::BAD_TOKEN, "its token has been used before"));
        }
        let is_privileged = self.settings.site().is_privileged(token.uid);
        let permit = if is_privileged {
            None
        } else {
            Some(limits.charge(token.uid, header.body_length).await?)
        };
        body.reserve_exact((header.body_length as usize).saturating_sub(body.len()));
        read_up_to(stream, &mut body, header.body_length).await?;
        if !Hash::binds(&token.payload, header.kind, &body) {
            return Err(Refusal::new(code::BAD_TOKEN, "its token was made for another message"));
        }
        let origin = header.origin.0.unwrap_or(peer);
        Ok((
            Request {
                header,
                body,
                credentials: self.settings.site().credentials,
                sender: token.uid,
                is_privileged,
                origin,
                is_answered: watch::Sender::default(),
            },
            permit,
        ))
    }

    /// Reads the header and decodes its token. Also returns the start of the body.
    async fn receive_head(
        &self,
        stream: &mut TcpStream,
    ) -> Result<(Header, Vec<u8>, DecodedToken), Refusal> {
        let length = stream.read_u32().await.map_err(Refusal::malformed)?;
        if length > MAX_BODY {
            return Err(Refusal::malformed(format!(
                "it has {length} bytes, and the most is {MAX_BODY}"
            )));
        }
        let mut head = Vec::with_capacity(USUAL_MESSAGE);
        read_up_to(stream, &mut head, length.min(MAX_HEAD)).await?;
        if let Some(version) = Header::foreign_version(&head) {
            return Err(Refusal::bad_version(version));
        }
        let mut body = &head[..];
        let header = Header::pull(&mut body).map_err(Refusal::malformed)?;
        let site = self.settings.site();
        if header
            .token
            .as_ref()
            .is_some_and(|token| token.plugin != site.authenticator().plugin_id())
        {
            return Err(Refusal::malformed(
                "the message is authenticated by another plugin than AuthType's",
            ));
        }
        if head.len() - body.len() + header.body_length as usize != length as usize {
            return Err(Refusal::malformed("its two lengths disagree"));
        }
        let token = header
            .token
            .as_ref()
            .ok_or_else(|| Refusal::new(code::BAD_TOKEN, "it has no token"))?;
        let token = site
            .authenticator()
            .decode_token(&token.text, Purpose::Message)
            .await
            .map_err(|error| Refusal::new(code::BAD_TOKEN, error))?;
        Ok((header, body.to_vec(), token))
    }
}

impl Refusal {
    pub fn bad_version(version: u16) -> Self {
        let (theirs, ours) = (version >> 8, Version::range());
        Self::new(
            code::BAD_VERSION,
            format!("it is in Slurm's protocol {theirs}, and this release speaks {ours}"),
        )
    }
}

/// The buffer grows only as bytes arrive.
async fn read_up_to(
    stream: &mut TcpStream,
    bytes: &mut Vec<u8>,
    length: u32,
) -> Result<(), Refusal> {
    let missing = u64::from(length).saturating_sub(bytes.len() as u64);
    stream.take(missing).read_to_end(bytes).await.map_err(Refusal::malformed)?;
    if bytes.len() == length as usize { Ok(()) } else { Err(Refusal::malformed("it is cut short")) }
}

fn frame(version: Version, reply: Reply, relayed: Vec<Relayed>) -> Vec<u8> {
    Header { relayed, ..Header::new(version, reply.kind, None) }.frame(&reply.body)
}
