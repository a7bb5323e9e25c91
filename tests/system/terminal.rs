//! `run` typed at a real shell, on a real pty.

use crate::harness::User::Alice;
use crate::harness::{Fixture, Report, Screen};

tests![
    the_job_gets_a_fresh_terminal_like_ours,
    ctrl_c_interrupts_and_leaves_a_loop,
    ctrl_z_and_fg_work,
    exec_gives_a_shell_with_job_control_in_a_pid_namespace,
    a_pipeline_keeps_its_keyboard_until_the_job_asks,
    a_background_job_that_reads_is_stopped,
    overlapping_runs_leave_the_terminal_as_it_was,
    a_redirected_job_can_still_prompt,
];

fn the_job_gets_a_fresh_terminal_like_ours() {
    let fixture = Fixture::new();
    let mut screen = Screen::open(&fixture);
    for run in ["run", "run -q --standalone"] {
        let job = r#"sh -c 'stty size; [ $(stat -c %d.%i $(tty)) != $1 ] && read x && echo got-$x >/dev/tty; stty raw; exit 3' - $(stat -c %d.%i $(tty))"#;
        screen.press(&format!("before=$(stty -g); jobfence {run} -- {job}\n"), "31 201\r\n");
        screen.press("ab\x7fc\r", "got-ac\r\n");
        screen.press("", "prompt> ");
        screen.press(
            "echo status-$? same-$([ $before = $(stty -g) ] && echo yes)\n",
            "status-3 same-yes",
        );
    }
    screen.press("jobfence run -- sh -c 'trap \"stty size; exit\" WINCH; echo a$((1+1)); while :; do sleep 0.1; done'\n", "a2");
    let resize = std::process::Command::new("stty")
        .args(["cols", "99"])
        .stdin(screen.keyboard.try_clone().unwrap())
        .status();
    assert!(resize.unwrap().success());
    screen.press("", "31 99");
}

fn ctrl_c_interrupts_and_leaves_a_loop() {
    let fixture = Fixture::new();
    let mut screen = Screen::open(&fixture);
    screen.press(
        "for i in 1 2; do jobfence run -- sh -c 'echo a$((1+1)); exec sleep 600'; done\n",
        "a2",
    );
    screen.await_raw();
    screen.press("\x03", "prompt> ");
    screen.press("echo status-$?\n", "status-130");
    fixture.wait(1).assert_ended("CANCELLED", "SIGINT");

    let script = "for i in 1 2; do jobfence run -- sh -c 'echo b$((2+2)); exec sleep 600'; done";
    std::fs::write(fixture.work.join("script"), script).unwrap();
    screen.press("bash script\n", "b4");
    screen.await_raw();
    screen.press("\x03", "prompt> ");
}

fn ctrl_z_and_fg_work() {
    let fixture = Fixture::new();
    let mut screen = Screen::open(&fixture);
    screen.press("jobfence run -- sh -c 'echo a$((1+1)); read x; echo got-$x' 2>errors\n", "a2");
    screen.await_raw();
    screen.press("\x1a", "Stopped");
    screen.press("echo b$((2+2))\n", "b4");
    screen.press("fg\n", "2> errors");
    screen.await_raw();
    screen.press("back\r", "got-back");
    fixture.wait(1).assert_ended("COMPLETED", "code 0");
}

fn a_pipeline_keeps_its_keyboard_until_the_job_asks() {
    let fixture = Fixture::new();
    let mut screen = Screen::open(&fixture);
    // The reader stands for a pager, and the job outlasts it.
    let pager = "(read first; echo a$((1+1)); read key </dev/tty; echo pager-$key; touch paged)";
    screen.press(
        &format!(
            "jobfence run -- sh -c 'echo 1; until [ -e paged ]; do sleep 0.1; done' | {pager}\n"
        ),
        "a2",
    );
    screen.press("q\n", "pager-q");
    screen.press("", "prompt> ");
    screen.press(
        "echo piped | jobfence run -- sh -c 'read a; read b </dev/tty; echo $a-$b' | tr a-z A-Z\n",
        "\n",
    );
    screen.await_raw();
    screen.press("typed\r", "PIPED-TYPED\r\n");
}

fn a_background_job_that_reads_is_stopped() {
    let fixture = Fixture::new();
    let mut screen = Screen::open(&fixture);
    screen.press("set -b; jobfence run -- sh -c 'read x; echo got-$x' &\n", "Stopped");
    screen.press("echo b$((2+2))\n", "b4");
    screen.press("fg\n", "got-$x'");
    screen.await_raw();
    screen.press("late\r", "got-late");
}

fn overlapping_runs_leave_the_terminal_as_it_was() {
    let fixture = Fixture::new();
    let script = "before=$(stty -g); mkfifo first second
        jobfence run -- sh -c 'read x < first' </dev/tty & until [ $before != $(stty -g) ]; do sleep 0.1; done; first=$!
        jobfence run -- sh -c 'sleep 1; echo > first; read x < second' </dev/tty & wait $first; echo > second; wait
        echo same-$([ $before = $(stty -g) ] && echo yes)-";
    std::fs::write(fixture.work.join("script"), script).unwrap();
    assert!(Screen::open(&fixture).press("bash script\n", "-\r\n").ends_with("same-yes"));
}

fn a_redirected_job_can_still_prompt() {
    let fixture = Fixture::new();
    let mut screen = Screen::open(&fixture);
    screen.press("jobfence run -- sh -c 'read x </dev/tty; echo $x' </dev/null &>answer\n", "\n");
    screen.await_raw();
    screen.press("secret\r", "prompt> ");
    assert_eq!(fixture.file("answer"), "secret");
}

fn exec_gives_a_shell_with_job_control_in_a_pid_namespace() {
    let fixture = Fixture::new();
    let id = fixture.occupy(Alice, "--isolate-pids");
    let mut screen = Screen::open(&fixture);
    let shell = format!("jobfence exec {id} -- env PS1='in''side> ' bash --norc --noediting -i\n");
    assert!(!screen.press(&shell, "inside> ").contains("job control"));
    screen.press("sh -c 'echo up $$; exec sleep 600'\n", "up 5");
    screen.press("\x1a", "Stopped");
    screen.press("disown %1; exit 4\n", "prompt> ");
    screen.press("echo status $?\n", "status 4");
    fixture.release(id);
}
