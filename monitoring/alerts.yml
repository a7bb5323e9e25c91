groups:
  - name: jobfence
    rules:
      - alert: JobfenceNodeDrained
        expr: jobfence_node_drain_info == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} starts no jobs: {{ $labels.reason }}"
          description: "`jobfence node` gives every reason. Once it is fixed, run `jobfence resume`."

      - alert: JobfenceGpuUnhealthy
        expr: jobfence_gpu_healthy == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "GPU {{ $labels.gpu }} of {{ $labels.instance }} has failed or is missing"
          description: "No job gets {{ $labels.uuid }}. `jobfence gpus` gives the reason."

      - alert: JobfenceOomBurst
        expr: increase(jobfence_jobs_ended_total{state="OUT_OF_MEMORY"}[10m]) >= 5
        labels:
          severity: warning
        annotations:
          summary: "{{ $value | printf \"%.0f\" }} jobs ran out of memory on {{ $labels.instance }} in 10 minutes"
          description: "`jobfence list --all` shows whose they are, and `jobfence show` what each should ask for."

      # By job, so that an idle share is found beside a busy one.
      - alert: JobfenceGpuAllocatedButIdle
        expr: avg_over_time(jobfence_job_gpu_utilization_ratio[5m]) < 0.02 and jobfence_job_gpu_utilization_ratio
        for: 1h
        labels:
          severity: info
        annotations:
          summary: "Job {{ $labels.jobid }} of {{ $labels.user }} has not used its GPU on {{ $labels.instance }} for an hour"
          description: "`idle.after` in the configuration ends such jobs after a warning."

      - alert: JobfenceFenceWeakerThanConfigured
        expr: >-
          jobfence_node_enforcement_level < jobfence_node_minimum_level
          or min without (jobid, user) (jobfence_job_enforcement_level) < jobfence_node_minimum_level
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "The {{ $labels.resource }} limit on {{ $labels.instance }} is held more weakly than configured"
          description: "`jobfence doctor` says what the host lacks, and `jobfence show` gives each job's levels."

      - alert: JobfenceLimitsTamperedWith
        expr: increase(jobfence_limits_repaired_total[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "Something on {{ $labels.instance }} changed the limits of running jobs"
          description: "They were put back. The daemon's log names the files."
