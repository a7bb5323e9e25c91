//! `adopt`, behind a real sshd with pam_systemd.

use crate::harness::User::{Alice, Root};
use crate::harness::{Fixture, Report, RunExt, assert_has};

tests![an_ssh_login_joins_the_job_or_is_denied];

fn an_ssh_login_joins_the_job_or_is_denied() {
    let fixture = Fixture::new();
    let _undo = fixture.undo("mv sshd /etc/pam.d/sshd; rm -r ~alice/.ssh; loginctl terminate-user alice; systemctl stop user-1001.slice");
    let adopt = format!(
        "pam_exec.so quiet stdout /usr/local/bin/jobfence adopt --socket {}",
        fixture.socket.display()
    );
    let install = format!(
        "cp /etc/pam.d/sshd .; printf '%s required {adopt}\\n' account session >> /etc/pam.d/sshd; mknod -m 666 nvidia0 c 195 0"
    );
    fixture.sh(Root, &install).ok();
    fixture.sh(Alice, "ssh-keygen -q -t ed25519 -N '' -f key && install -D -m 600 key.pub ~alice/.ssh/authorized_keys").ok();
    let ssh = "exec ssh -i key -o StrictHostKeyChecking=no -o BatchMode=yes alice@127.0.0.1";
    fixture
        .sh(Alice, &format!("{ssh} true"))
        .fails(255, "access denied for alice: the user has no running job");

    let id = fixture.occupy(Alice, "--mem 64M -c 1");
    let probe = format!(
        "cat /proc/self/cgroup; nproc; cat {}/nvidia0 2>&1; probe hog 200 0; echo $?; exec sleep 600",
        fixture.work.display()
    );
    let mut login = fixture.shell(Alice, &format!("{ssh} '{probe}'")).background();
    assert_has(login.line(), &format!("/job_{id}/work/step_extern"));
    assert_eq!(login.line(), "1");
    assert_has(login.line(), "Operation not permitted");
    assert_eq!(login.line(), "137");
    fixture.release(id);
    assert_eq!(login.wait().code(), Some(255));
    assert_eq!(fixture.show(id).number("/usage/oom_kills"), 1.0);
}
