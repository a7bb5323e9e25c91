# For `promtool test rules`. Each alert fires for its cause, and not for the harmless series beside it.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'jobfence_node_drain_info{instance="a",cause="admin",reason="new fans"}', values: 1x10}
      - {series: 'jobfence_node_drain_info{instance="b",cause="admin",reason="a moment"}', values: 1 1 stale}
    alert_rule_test:
      - {eval_time: 4m, alertname: JobfenceNodeDrained}
      - eval_time: 6m
        alertname: JobfenceNodeDrained
        exp_alerts:
          - exp_labels: {instance: a, cause: admin, reason: new fans, severity: warning}
            exp_annotations:
              summary: "a starts no jobs: new fans"
              description: "`jobfence node` gives every reason. Once it is fixed, run `jobfence resume`."

  - interval: 1m
    input_series:
      - {series: 'jobfence_gpu_healthy{instance="a",gpu="0",uuid="GPU-a"}', values: 1x5}
      - {series: 'jobfence_gpu_healthy{instance="a",gpu="1",uuid="GPU-b"}', values: 1 1 0 0 0 1}
    alert_rule_test:
      - {eval_time: 5m, alertname: JobfenceGpuUnhealthy}
      - eval_time: 4m
        alertname: JobfenceGpuUnhealthy
        exp_alerts:
          - exp_labels: {instance: a, gpu: "1", uuid: GPU-b, severity: critical}
            exp_annotations:
              summary: "GPU 1 of a has failed or is missing"
              description: "No job gets GPU-b. `jobfence gpus` gives the reason."

  - interval: 1m
    input_series:
      - {series: 'jobfence_jobs_ended_total{instance="a",state="OUT_OF_MEMORY"}', values: 0+1x20}
      - {series: 'jobfence_jobs_ended_total{instance="a",state="COMPLETED"}', values: 0+9x20}
      # A daemon that restarted.
      - {series: 'jobfence_jobs_ended_total{instance="b",state="OUT_OF_MEMORY"}', values: 90x14 0 1x4}
    alert_rule_test:
      - eval_time: 20m
        alertname: JobfenceOomBurst
        exp_alerts:
          - exp_labels: {instance: a, state: OUT_OF_MEMORY, severity: warning}
            exp_annotations:
              summary: "10 jobs ran out of memory on a in 10 minutes"
              description: "`jobfence list --all` shows whose they are, and `jobfence show` what each should ask for."

  - interval: 1m
    input_series:
      - {series: 'jobfence_job_gpu_utilization_ratio{instance="a",jobid="1",user="alice"}', values: 0x70}
      - {series: 'jobfence_job_gpu_utilization_ratio{instance="a",jobid="2",user="bob"}', values: 0x30 0.9 0x40}
      - {series: 'jobfence_job_gpu_utilization_ratio{instance="a",jobid="3",user="bob"}', values: 0x62 stale}
    alert_rule_test:
      - {eval_time: 50m, alertname: JobfenceGpuAllocatedButIdle}
      - eval_time: 65m
        alertname: JobfenceGpuAllocatedButIdle
        exp_alerts:
          - exp_labels: {instance: a, jobid: "1", user: alice, severity: info}
            exp_annotations:
              summary: "Job 1 of alice has not used its GPU on a for an hour"
              description: "`idle.after` in the configuration ends such jobs after a warning."

  - interval: 1m
    input_series:
      - {series: 'jobfence_node_minimum_level{instance="a",resource="memory"}', values: 2x5}
      - {series: 'jobfence_node_enforcement_level{instance="a",resource="memory"}', values: 1x5}
      - {series: 'jobfence_node_minimum_level{instance="a",resource="pids"}', values: 2x5}
      - {series: 'jobfence_node_enforcement_level{instance="a",resource="pids"}', values: 2x5}
      - {series: 'jobfence_job_enforcement_level{instance="a",resource="pids",jobid="1",user="bob"}', values: 2x5}
      - {series: 'jobfence_node_minimum_level{instance="b",resource="gpu"}', values: 2x5}
      - {series: 'jobfence_node_enforcement_level{instance="b",resource="gpu"}', values: 3x5}
      - {series: 'jobfence_job_enforcement_level{instance="b",resource="gpu",jobid="7",user="bob"}', values: 1x5}
    alert_rule_test:
      - eval_time: 3m
        alertname: JobfenceFenceWeakerThanConfigured
        exp_alerts:
          - exp_labels: {instance: a, resource: memory, severity: critical}
            exp_annotations:
              summary: "The memory limit on a is held more weakly than configured"
              description: "`jobfence doctor` says what the host lacks, and `jobfence show` gives each job's levels."
          - exp_labels: {instance: b, resource: gpu, severity: critical}
            exp_annotations:
              summary: "The gpu limit on b is held more weakly than configured"
              description: "`jobfence doctor` says what the host lacks, and `jobfence show` gives each job's levels."

  - interval: 1m
    input_series:
      - {series: 'jobfence_limits_repaired_total{instance="a"}', values: 0 0 1x20}
    alert_rule_test:
      - {eval_time: 15m, alertname: JobfenceLimitsTamperedWith}
      - eval_time: 3m
        alertname: JobfenceLimitsTamperedWith
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "Something on a changed the limits of running jobs"
              description: "They were put back. The daemon's log names the files."
