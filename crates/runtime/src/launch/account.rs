//! Looks up users in the name service (NSS), and switches to their identity.

use std::ffi::CString;
use std::io;

use nix::unistd::{
    Gid, User, getegid, geteuid, getgrouplist, setegid, seteuid, setgroups, setresgid, setresuid,
};
use serde::{Deserialize, Serialize};

use super::Environment;
use jobfence_types::{OsText, Uid};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Who {
    Id(Uid),
    /// A user name or, if there is no such user, a numeric uid.
    Name(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Account {
    pub uid: Uid,
    pub gid: u32,
    pub name: String,
    pub home: OsText,
    pub shell: OsText,
    /// The group in the user's passwd entry; `None` for a uid that has no entry.
    listed_gid: Option<u32>,
    /// Supplementary groups that are already known, as from a controller. If empty, the name service is asked.
    #[serde(default)]
    groups: Vec<u32>,
}

impl Account {
    /// Can block for as long as the name service does.
    pub fn look_up(who: &Who) -> io::Result<Option<Self>> {
        let user = match who {
            Who::Id(uid) => User::from_uid(uid.0.into())?,
            Who::Name(name) => match (User::from_name(name)?, name.parse::<u32>()) {
                (None, Ok(uid)) => User::from_uid(uid.into())?,
                (user, _) => user,
            },
        };
        Ok(user.map(|user| Self {
            uid: Uid(user.uid.as_raw()),
            gid: user.gid.as_raw(),
            name: user.name,
            home: user.dir.into(),
            shell: user.shell.into(),
            listed_gid: Some(user.gid.as_raw()),
            groups: Vec::new(),
        }))
    }

    /// The account of a running process, which keeps its present group, as after `newgrp`.
    /// Containers often run under a uid that has no entry.
    pub fn of_process(entry: Option<Self>, uid: Uid, gid: u32) -> Self {
        let unlisted = || Self {
            uid,
            gid,
            name: uid.to_string(),
            home: "/".into(),
            shell: "/bin/sh".into(),
            listed_gid: None,
            groups: Vec::new(),
        };
        Self { gid, ..entry.unwrap_or_else(unlisted) }
    }

    /// An account whose details come from a controller. The node's name service need not know the user.
    pub fn vouched(uid: Uid, gid: u32, name: String, home: OsText, shell: OsText) -> Self {
        Self { uid, gid, name, home, shell, listed_gid: Some(gid), groups: Vec::new() }
    }

    pub fn with_groups(self, groups: Vec<u32>) -> Self {
        Self { groups, ..self }
    }

    /// Can block for as long as the name service does.
    pub fn with_listed_groups(self) -> io::Result<Self> {
        let groups = self.all_groups()?.into_iter().map(Gid::as_raw).collect();
        Ok(self.with_groups(groups))
    }

    /// Empty unless they have been looked up or given.
    pub fn groups(&self) -> &[u32] {
        &self.groups
    }

    fn all_groups(&self) -> io::Result<Vec<Gid>> {
        Ok(match self.listed_gid {
            _ if !self.groups.is_empty() => self.groups.iter().copied().map(Gid::from).collect(),
            Some(gid) => getgrouplist(&CString::new(self.name.as_str())?, gid.into())?,
            None => Vec::new(),
        })
    }

    /// The variables that a login starts with.
    pub fn environment(&self) -> Environment {
        let variables = [
            ("HOME", self.home.clone()),
            ("USER", (&self.name).into()),
            ("LOGNAME", (&self.name).into()),
            ("SHELL", self.shell.clone()),
            ("PATH", "/usr/local/bin:/usr/bin:/bin".into()),
        ];
        variables.map(|(name, value)| (name.to_owned(), value)).into()
    }

    /// Switches to this user permanently.
    pub fn assume(&self) -> io::Result<()> {
        let (uid, gid) = self.take_groups()?;
        setresgid(gid, gid, gid)?;
        Ok(setresuid(uid, uid, uid)?)
    }

    /// Runs `action` with the user's effective ids, then restores root's. The user's supplementary groups stay set.
    pub(crate) fn with_effective_ids<T>(&self, action: impl FnOnce() -> T) -> io::Result<T> {
        let (own_uid, own_gid) = (geteuid(), getegid());
        let (uid, gid) = self.take_groups()?;
        setegid(gid).and_then(|()| seteuid(uid))?;
        let done = action();
        seteuid(own_uid).and_then(|()| setegid(own_gid))?;
        Ok(done)
    }

    /// Sets the supplementary groups, and returns the uid and gid for the caller to set.
    fn take_groups(&self) -> io::Result<(nix::unistd::Uid, Gid)> {
        // To the kernel, an id of -1 means "unchanged", so the process would stay root.
        if self.uid.0 == u32::MAX || self.gid == u32::MAX {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        setgroups(&self.all_groups()?)?;
        Ok((self.uid.0.into(), self.gid.into()))
    }
}
