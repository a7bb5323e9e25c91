use super::*;
use jobfence_runtime::launch::Account;
use jobfence_types::{Span, Spec, config};

fn add_job(journal: &mut Journal, ended_at: Option<Timestamp>) {
    let report = [Report { id: journal.next_id().unwrap(), ended_at, ..Report::sample() }];
    let account = Account::of_process(None, report[0].uid, 1);
    let admitted = Admitted::new(Spec::default(), account, Span::seconds(1));
    journal.insert(&report, &admitted, None, &[]).unwrap();
    journal.update(&report, None, false).unwrap();
}

fn ids(journal: &Journal) -> Vec<u64> {
    let everything = Filter { ended_too: true, limit: 100, ..Filter::default() };
    journal.reports(&everything).unwrap().iter().map(|report| report.id.0).collect()
}

#[test]
fn retention_spares_unfinished_jobs_and_reuses_no_id() {
    let directory = tempfile::tempdir().unwrap();
    let mut journal = Journal::open(&directory.path().join("journal")).unwrap();
    let now = Timestamp::now();
    add_job(&mut journal, None);
    (0..9).for_each(|_| add_job(&mut journal, Some(now)));
    let keep = config::Journal {
        keep_jobs: 2.try_into().unwrap(),
        keep_for: Span::seconds(60),
        ..config::Journal::default()
    };
    journal.prune(&keep, &[JobId(3)].into(), now).unwrap();
    assert_eq!(
        (ids(&journal), journal.cursors().unwrap()),
        (vec![1, 3, 9, 10], Cursor(10)..=Cursor(20))
    );
    journal.prune(&keep, &BTreeSet::new(), now + std::time::Duration::from_secs(600)).unwrap();
    assert_eq!((ids(&journal), journal.cursors().unwrap()), (vec![1], Cursor(20)..=Cursor(20)));
    assert_eq!(journal.next_id().unwrap(), JobId(11));
}

#[test]
fn a_bad_page_costs_its_own_rows_only_however_high_the_ids() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("journal");
    let mut journal = Journal::open(&path).unwrap();
    journal.0.execute("REPLACE INTO sqlite_sequence VALUES ('jobs', 600000)", []).unwrap();
    (0..40).for_each(|_| add_job(&mut journal, Some(Timestamp::now())));
    let query =
        "SELECT pageno, ncell FROM dbstat WHERE name = 'jobs' AND pagetype = 'leaf' ORDER BY path";
    let (page, rows): (u64, u64) =
        journal.0.query_row(query, [], |row| Ok((row.get(0)?, row.get(1)?))).unwrap();
    drop(journal);
    let file = File::options().write(true).open(&path).unwrap();
    std::os::unix::fs::FileExt::write_all_at(&file, &[0xa5; 4096], (page - 1) * 4096).unwrap();

    let new = Replacement::begin(&path, Journal::open_damaged(&path).as_ref()).unwrap();
    assert!(rows < 10 && !new.is_loss_known);
    assert_eq!(ids(&new.journal), Vec::from_iter(600_001 + rows..=600_040));
}

#[test]
fn a_replacement_that_a_crash_cut_short_is_completed() {
    let directory = tempfile::tempdir().unwrap();
    let file = |name| directory.path().join(name);
    add_job(&mut Journal::open(&file("journal.ready")).unwrap(), None);
    std::fs::write(file("journal"), "damaged").unwrap();
    Replacement::resume(&file("journal")).unwrap();
    assert_eq!(ids(&Journal::open(&file("journal")).unwrap()), [1]);
    assert!(!file("journal.ready").exists());
}

#[test]
fn refuses_a_later_version_and_a_strangers_database() {
    let directory = tempfile::tempdir().unwrap();
    let error = |name: &str| Journal::open(&directory.path().join(name)).err().unwrap().to_string();
    Journal::open(&directory.path().join("later"))
        .unwrap()
        .0
        .pragma_update(None, "user_version", 99)
        .unwrap();
    assert!(error("later").contains("version 99, from a later release"));
    Connection::open(directory.path().join("other"))
        .unwrap()
        .execute("CREATE TABLE t (a)", [])
        .unwrap();
    assert!(error("other").contains("not a jobfence journal"));
}

#[test]
fn reads_all_of_version_1() {
    let (journal, _directory) = restore(include_str!("../../../../tests/formats/journal-1.sql"));
    assert_eq!(ids(&journal), [1, 2, 3]);
    assert!(journal.withdrawn("any").unwrap().is_empty());
    assert!(journal.own_slices("any").unwrap().is_empty());
    assert!(journal.next_notice().unwrap().is_none());
    let unfinished = journal.unfinished().unwrap();
    assert_eq!(
        unfinished.iter().map(|job| job.placement.is_some()).collect::<Vec<_>>(),
        [true, false]
    );
    assert_eq!(journal.submission(JobId(3)).unwrap().spec.env["GREETING"], "hello".into());
    assert_eq!(journal.find_key(Uid(1001), "nightly").unwrap().unwrap().0, JobId(1));
    assert_eq!(journal.drains().unwrap()[0].reason, "fan swap");
    assert_eq!(journal.events_after(Cursor(0), 100).unwrap().len(), 7);
}

#[test]
fn opens_a_version_4_journal_whole() {
    let (journal, _directory) = restore(include_str!("../../../../tests/formats/journal-4.sql"));
    assert_eq!(ids(&journal), [1, 2, 3]);
    let [running, held] = &journal.unfinished().unwrap()[..] else { panic!() };
    let request = &running.placement.as_ref().unwrap().fence.request;
    assert_eq!((request.tmp_bytes.0, request.isolate_pids), (16 << 20, true));
    assert_eq!(running.report.requeue, Some(true));
    assert_eq!((held.report.held, held.report.attempt), (true, 2));
    assert_eq!(journal.submission(JobId(3)).unwrap().spec.env["GREETING"], "hello".into());
    assert_eq!(journal.drains().unwrap()[0].job, Some(JobId(3)));
    assert_eq!(journal.events_after(Cursor(9), 100).unwrap().len(), 6);
}

#[test]
fn opens_a_version_5_journal_whole() {
    let (journal, _directory) = restore(include_str!("../../../../tests/formats/journal-5.sql"));
    let [running] = &journal.unfinished().unwrap()[..] else { panic!() };
    assert!(running.placement.as_ref().unwrap().fence.request.assigned);
    assert_eq!(
        journal.submission(JobId(9)).unwrap().hook_variables["SLURM_CLUSTER_NAME"],
        "test".into()
    );
    assert!(journal.submission(JobId(9)).unwrap().handling.terms_only_tasks);
    assert_eq!(journal.controller_state().unwrap().len(), 3);
}

#[test]
fn opens_a_version_6_journal_whole() {
    let (journal, _directory) = restore(include_str!("../../../../tests/formats/journal-6.sql"));
    let [last, changed, dependant] = &journal.unfinished().unwrap()[..] else { panic!() };
    assert!(last.weight.own == 0 && last.weight.shared > 0 && changed.weight.own > 0);
    assert_eq!(dependant.report.queue.dependency, "aftercorr:1".parse().ok());
    let spec = |id| journal.submission(JobId(id)).unwrap().spec;
    assert_eq!([spec(1).name, spec(3).name], ["wrap", "changed"].map(|name| Some(name.to_owned())));
    assert_eq!(spec(1).env["GREETING"], "hello".into());
    assert_eq!(
        journal.ids_of(&["1_1".parse().unwrap(), "4".parse().unwrap()], None, 9).unwrap(),
        [2, 4].map(JobId)
    );
}

#[test]
fn opens_a_version_7_journal_whole() {
    let (mut journal, _directory) =
        restore(include_str!("../../../../tests/formats/journal-7.sql"));
    let results = journal.pruned_results(JobId(1).into(), JobId(0), 9).unwrap();
    let told = results.iter().map(|it| format!("{} {}", it.reference, it.verdict.state));
    assert_eq!(Vec::from_iter(told), ["1_1 COMPLETED", "1_0 FAILED"]);
    let all = AttemptFilter { since: None, uid: None, job: None, after: 0, limit: 9 };
    let [(_, first)] = &journal.attempts(&all).unwrap()[..] else { panic!() };
    assert_eq!((first.id, first.attempt, first.applied_requests.len()), (JobId(4), 1, 1));
    let held = journal.report(JobId(4)).unwrap().unwrap();
    assert_eq!(held.attempt, 2);
    journal.update(&[Report { ended_at: Some(Timestamp::now()), ..held }], None, false).unwrap();
    assert!(journal.kept_submission(JobId(4)).unwrap().is_some());
}

#[test]
fn opens_a_version_8_journal_whole() {
    let (mut journal, _directory) =
        restore(include_str!("../../../../tests/formats/journal-8.sql"));
    assert_eq!(ids(&journal), [1, 2, 3]);
    let kept = |journal: &Journal, id| journal.kept_submission(JobId(id)).unwrap().unwrap();
    assert_eq!(kept(&journal, 2).spec.env["GREETING"], "hello".into());
    assert!(kept(&journal, 3).is_environment_erased && kept(&journal, 3).spec.script.is_some());
    let keep =
        config::Journal { keep_environment_for: Span::seconds(1), ..config::Journal::default() };
    let ended_at = journal.report(JobId(3)).unwrap().unwrap().ended_at.unwrap();
    journal.prune(&keep, &BTreeSet::new(), ended_at + std::time::Duration::from_secs(9)).unwrap();
    assert!(kept(&journal, 2).is_environment_erased && kept(&journal, 2).spec.env.is_empty());
}

#[test]
fn an_id_that_is_used_again_keeps_its_earlier_attempt() {
    let directory = tempfile::tempdir().unwrap();
    let mut journal = Journal::open(&directory.path().join("journal")).unwrap();
    add_job(&mut journal, Some(Timestamp::now()));
    let again = [Report { id: JobId(1), attempt: 2, ended_at: None, ..Report::sample() }];
    let account = Account::of_process(None, again[0].uid, 1);
    let admitted = Admitted::new(Spec::default(), account, Span::seconds(1));
    journal.insert(&again, &admitted, None, &[]).unwrap();
    let all = AttemptFilter { since: None, uid: None, job: None, after: 0, limit: 9 };
    let attempts = journal.attempts(&all).unwrap();
    assert_eq!(Vec::from_iter(attempts.iter().map(|(_, job)| job.attempt)), [1]);
}

#[test]
fn a_job_is_kept_until_the_notify_hook_has_heard_of_it() {
    let directory = tempfile::tempdir().unwrap();
    let mut journal = Journal::open(&directory.path().join("journal")).unwrap();
    let now = Timestamp::now();
    (0..3).for_each(|_| add_job(&mut journal, Some(now)));
    journal.update(&[journal.report(JobId(1)).unwrap().unwrap()], None, true).unwrap();
    let keep = config::Journal {
        keep_jobs: 1.try_into().unwrap(),
        keep_for: Span::seconds(60),
        ..config::Journal::default()
    };
    journal.prune(&keep, &BTreeSet::new(), now).unwrap();
    assert_eq!(journal.next_notice().unwrap().map(|job| job.id), Some(JobId(1)));
    // The hook has heard of an earlier attempt only.
    journal.forget_notice(JobId(1), 0).unwrap();
    assert!(journal.next_notice().unwrap().is_some());
    journal.forget_notice(JobId(1), 1).unwrap();
    journal.prune(&keep, &BTreeSet::new(), now).unwrap();
    assert_eq!(ids(&journal), [3]);
}

fn restore(dump: &str) -> (Journal, tempfile::TempDir) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("journal");
    Connection::open(&path).unwrap().execute_batch(dump).unwrap();
    (Journal::open(&path).unwrap(), directory)
}
