//! Answers one request of a task. An error ends the step, since MPI cannot go on without the answer.

use anyhow::bail;

use crate::message::Message;
use crate::store::Store;
use crate::world::OtherNodes;

fn reply(command: &str, has_worked: bool) -> Message {
    Message::new(command).with("rc", u8::from(!has_worked))
}

fn with_optional(message: Message, key: &str, value: Option<String>) -> Message {
    value.into_iter().fold(message, |message, value| message.with(key, value))
}

fn refuse(request: &Message) -> anyhow::Result<Message> {
    match (request.command(), request.get("exitcode")) {
        ("abort", Some(code)) => bail!("it has called MPI_Abort with the code {code:?}"),
        ("abort", None) => bail!("it has called MPI_Abort"),
        (other, _) => bail!("PMI's request {other:?} is not supported"),
    }
}

pub async fn answer_pmi1(
    store: &Store<'_, impl OtherNodes>,
    request: &Message,
) -> anyhow::Result<Message> {
    let (world, others, field) = (store.world, store.others, |key| request.require(key));
    Ok(match request.command() {
        "init" => {
            let (version, subversion) = if field("pmi_version")? == "2" { (2, 0) } else { (1, 1) };
            reply("response_to_init", true)
                .with("pmi_version", version)
                .with("pmi_subversion", subversion)
        }
        "get_maxes" => reply("maxes", true)
            .with("kvsname_max", 256)
            .with("keylen_max", 64)
            .with("vallen_max", 1024),
        "get_appnum" => reply("appnum", true).with("appnum", -1),
        "get_my_kvsname" => reply("my_kvsname", true).with("kvsname", &world.name),
        "get_universe_size" => reply("universe_size", true).with("size", world.size),
        "put" => store.put(field("key")?, field("value")?).map(|()| reply("put_result", true))?,
        "get" => {
            let value = store.get(field("key")?);
            with_optional(reply("get_result", value.is_some()), "value", value)
        }
        "barrier_in" => store.fence().await.map(|()| reply("barrier_out", true))?,
        "publish_name" => {
            reply("publish_result", others.publish(field("service")?, field("port")?).await?)
        }
        "unpublish_name" => reply("unpublish_result", others.unpublish(field("service")?).await?),
        "lookup_name" => {
            let port = others.look_up(field("service")?).await?;
            with_optional(reply("lookup_result", port.is_some()), "port", port)
        }
        "finalize" => reply("finalize_ack", true),
        _ => return refuse(request),
    })
}

pub async fn answer_pmi2(
    store: &Store<'_, impl OtherNodes>,
    rank: u32,
    request: &Message,
) -> anyhow::Result<Message> {
    let (world, others, field) = (store.world, store.others, |key| request.require(key));
    let done = |has_worked: bool| {
        let start = Message::new(&format!("{}-response", request.command()));
        // A client with threads matches replies by this.
        with_optional(start, "thrid", request.get("thrid").map(str::to_owned))
            .with("rc", u8::from(!has_worked))
    };
    let found = |value: Option<String>| {
        with_optional(
            done(true).with("found", if value.is_some() { "TRUE" } else { "FALSE" }),
            "value",
            value,
        )
    };
    Ok(match request.command() {
        "fullinit" => {
            let version = done(true).with("pmi-version", 2).with("pmi-subversion", 0);
            let place = version.with("rank", rank).with("size", world.size).with("appnum", -1);
            place.with("debugged", "FALSE").with("pmiverbose", "FALSE")
        }
        "job-getid" => done(true).with("jobid", &world.name),
        "kvs-put" => store.put(field("key")?, field("value")?).map(|()| done(true))?,
        "kvs-get" => found(store.get(field("key")?)),
        "kvs-fence" => store.fence().await.map(|()| done(true))?,
        "info-getjobattr" => found(match field("key")? {
            "PMI_process_mapping" => Some(world.mapping.clone()),
            "universeSize" => Some(world.size.to_string()),
            _ => None,
        }),
        "info-putnodeattr" => {
            store.put_on_node(field("key")?, field("value")?).map(|()| done(true))?
        }
        "info-getnodeattr" => {
            let waits = request.get("wait").is_some_and(|it| it.eq_ignore_ascii_case("true"));
            found(store.get_on_node(field("key")?, waits).await)
        }
        "name-publish" => done(others.publish(field("name")?, field("port")?).await?),
        "name-unpublish" => done(others.unpublish(field("name")?).await?),
        "name-lookup" => match others.look_up(field("name")?).await? {
            // MPICH's client reads `port`, and Slurm's `value`.
            Some(port) => done(true).with("port", &port).with("value", port),
            None => done(false),
        },
        "finalize" => done(true),
        _ => return refuse(request),
    })
}
