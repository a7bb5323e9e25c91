-- A policy for a lab's GPU server: the cards go round, and CPU jobs have cores beside them.
-- Copy it beside the configuration, set the figures below, and name it in `policy.script`.

local HOUR = 3600
local DEFAULT_TIME = 12 * HOUR       -- for a GPU job that names no limit
local LONGEST_BATCH = 72 * HOUR
local LONGEST_INTERACTIVE = 8 * HOUR -- `jobfence run`, which people forget to end
local MOST_GPUS = 4                  -- for one job
local CPUS_PER_GPU = 4               -- for a job that names none, if the node has that many

local function gpus_in(view)
    local gpus = view.device_map.gpu
    return gpus and gpus.total_count or 0
end

local function check(gpus, time_limit, longest)
    if gpus > MOST_GPUS then
        crane.log_user("%d GPUs are too many; a job may have %d", gpus, MOST_GPUS)
    elseif gpus > 0 and time_limit > longest then
        crane.log_user("this GPU job may run for %d hours; give a shorter --time", longest // HOUR)
    else
        return crane.SUCCESS
    end
    return crane.ERROR
end

function crane_job_submit(job_desc, part_list, submit_uid)
    local asked, node = job_desc.req_total_res_view, part_list[1].res_total
    local gpus = gpus_in(asked)
    if gpus == 0 or submit_uid == 0 then
        return crane.SUCCESS
    end

    local longest = job_desc.type == crane.Interactive and LONGEST_INTERACTIVE or LONGEST_BATCH
    if check(gpus, job_desc.time_limit, longest) ~= crane.SUCCESS then
        return crane.ERROR
    end
    if job_desc.time_limit == 0 then
        job_desc.time_limit = math.min(DEFAULT_TIME, longest)
        crane.log_user("the time limit is %d hours; set it with --time", job_desc.time_limit // HOUR)
    end

    -- Left to the default, GPU jobs on all cards would take all cores.
    local per_gpu = math.min(CPUS_PER_GPU, node.cpu_count // math.max(gpus_in(node), gpus))
    if asked.cpu_count == 0 and not asked.device_map.gpu.shared and per_gpu * gpus > 1 then
        job_desc.cpus_per_task = per_gpu * gpus
        crane.log_user("the job gets %d CPUs; set that with -c", job_desc.cpus_per_task)
    end

    crane.log_info("%s asks for %d GPUs for %d s", job_desc.username, gpus, job_desc.time_limit)
    return crane.SUCCESS
end

-- Otherwise a job could be submitted small, and then made to grow.
function crane_job_modify(job_desc, job, part_list, modify_uid)
    local new_gpus = gpus_in(job_desc.req_total_res_view)
    if modify_uid == 0 or (new_gpus == 0 and job_desc.time_limit == 0) then
        return crane.SUCCESS
    end
    local gpus = new_gpus > 0 and new_gpus or gpus_in(job.req_total_res_view)
    local time_limit = job_desc.time_limit > 0 and job_desc.time_limit or job.time_limit
    return check(gpus, time_limit, job.type == crane.Interactive and LONGEST_INTERACTIVE or LONGEST_BATCH)
end
