-- Apply a batch of commands that a worker has read and checked, and delete them from the stream.
-- Workers may apply entries twice or out of order, so only entry ids decide what came first.
local ABORT_KEY_TTL_MS, MAX_LETTER_BYTES = 600000, 4096
-- A claim leaves out a longer command. Its worker fetches that, once it can renew the job's lease.
local MAX_SHORT_BYTES = 32768
local intake = args.intake

-- A job with a `verdict` is already set to end without running. See `jobs.lua` for a job's fields.
local function abort(job)
  if job.verdict then return end
  if job.state == 'waiting' then
    queue_ending(job.rid, 'aborted')
  elseif job.state == 'running' then
    redis.call('HSET', key('job', job.rid), 'abort', 1)
    add_wake('kind', 'abort', 'rid', job.rid, 'claim', job.claim)
  end
end

local function read_for_abort(rid)
  return read_job(rid, 'state', 'first', 'claim', 'verdict')
end

local function read_existing(item)
  return read_job(item.rid, 'state', 'entry', 'first', 'digest', 'unchecked', 'overtaken')
end

-- Whether the rid belongs to another command than this one.
local function is_taken(item, job)
  if job.state ~= 'submitted' then return job.state end
  local entry = job.entry
  return entry ~= item.entry and order_of(entry) < item.order and read_command(entry) ~= nil
end

-- Write a job's hash, over the client's record of its submit if there is one.
local function record_job(item, ...)
  local job = key('job', item.rid)
  -- A command that we cannot read keeps its client's digest, so that repeating it is no conflict.
  local existing = not item.digest and read_existing(item)
  local digest = item.digest or existing.entry == item.entry and existing.digest or 'malformed'
  redis.call('HSET', job, 'entry', item.entry, 'first', item.order, 'encoding', item.encoding,
    'digest', digest, 'tenant', item.tenant or DEFAULT_TENANT, ...)
  if item.user then redis.call('HSET', job, 'user', item.user) end
  if item.created then redis.call('HSET', job, 'created', item.created) end
  if item.traceparent then redis.call('HSET', job, 'traceparent', item.traceparent) end
  if item.notify then redis.call('HSET', job, 'notify', item.notify) end
end

local waiting = math.huge  -- an upper bound on the waiting jobs, recounted once it reaches the limit

local function over_limit(item)
  if waiting >= intake.max_waiting then waiting = count_waiting() end
  if waiting >= intake.max_waiting then
    return 'The queue has ' .. intake.max_waiting .. ' waiting jobs, the limit (max_waiting).'
  end
  local limit = item.user and intake.max_waiting_per_user
  if limit and tonumber(redis.call('HGET', key('users'), item.user) or 0) >= limit then
    return 'This user has ' .. limit .. ' waiting jobs, the limit (max_waiting_per_user).', 'user'
  end
end

local function over_tenant_limit(item)
  local limit, value = reached_limit(tenant_of(item.tenant), 1, tonumber(item.estimate))
  if not limit then return end
  if value == 0 then return 'This tenant may not queue jobs: its max_waiting is 0.', 'tenant' end
  local amount = limit == 'max_waiting' and ' waiting jobs' or ' tokens a minute'
  return 'This tenant may have ' .. value .. amount .. ', the limit (' .. limit .. ').', 'tenant'
end

-- Put a job in its lane, or refuse it. A client's submit has already checked its tenant's limits,
-- and Redis's memory if it could.
local function admit(item, data, existing)
  local was_submitted = existing.entry == item.entry
  local refusal, param = over_limit(item)
  if not refusal and not was_submitted then refusal, param = over_tenant_limit(item) end
  if not refusal and (existing.unchecked or not was_submitted) and reserve(data) == false then
    refusal = 'Redis is close to its maxmemory, where it would evict replies.'
  end
  if refusal then
    record_job(item)
    return queue_ending(item.rid, 'overloaded', refusal, param)
  end
  record_job(item, 'data', data, 'lane', item.lane, 'state', 'waiting', 'place', item.lane,
    'event_bytes', item.event_bytes, 'estimate', item.estimate)
  if #data > MAX_SHORT_BYTES then redis.call('HSET', key('job', item.rid), 'size', #data) end
  if not was_submitted then prepay(tenant_of(item.tenant), item.rid, tonumber(item.estimate)) end
  add_to_lane(item, item.lane, item.order)
  waiting = waiting + 1
  if item.expires_ms then
    local deadline = time_of(item.order) + item.expires_ms
    redis.call('ZADD', key('deadlines'), deadline, item.rid)
    redis.call('HSET', key('job', item.rid), 'message', item.expiry_message, 'deadline', deadline)
  end
end

-- A function for each `action` of an IntakeItem (`types.py`), and the entries that are done.
local apply, applied = {}, {}

local function delete_applied()
  if #applied > 0 then redis.call('XDEL', COMMANDS, unpack(applied)) end
  applied = {}
end

function apply.generate(item, data)
  local existing = read_existing(item)
  if not is_taken(item, existing) then
    admit(item, data, existing)
  elseif existing.digest and existing.digest ~= item.digest then
    return add_dead_letter('Job ' .. item.rid .. ' has another input, parameters, model or user. '
      .. 'Give each job its own rid.', data, item.rid)
  elseif item.order < (existing.first or '') then
    redis.call('HSET', key('job', item.rid), 'first', item.order)
  end
  -- An abort that was sent after this command may have been applied before it.
  local abort_order = existing.overtaken or redis.call('GET', key('abort', item.rid))
  if abort_order and item.order < abort_order then abort(read_for_abort(item.rid)) end
end

-- Abort the job if it was taken in from a command older than this abort. Returns whether it was.
local function abort_known(item)
  local job = read_for_abort(item.rid)
  local applies = job.first and job.first < item.order
  if applies then abort(job) end
  return applies
end

function apply.abort(item)
  if abort_known(item) then return end
  -- Its generate can only be an older entry that another worker has yet to apply.
  local existing = read_existing(item)
  if existing.state == 'submitted' and (existing.overtaken or '') < item.order then
    return redis.call('HSET', key('job', item.rid), 'overtaken', item.order)
  end
  delete_applied()
  local abort_key = key('abort', item.rid)
  local oldest = redis.call('XRANGE', COMMANDS, '-', '+', 'COUNT', 1)[1][1]
  if oldest ~= item.entry and (redis.call('GET', abort_key) or '') < item.order then
    redis.call('SET', abort_key, item.order, 'PX', ABORT_KEY_TTL_MS)
  end
end

function apply.shutdown(item)
  redis.call('ZADD', key('lane', 'shutdown'), 0, item.order)
  wake('shutdown')
end

function apply.refuse(item, data)
  local is_own = item.rid and not is_taken(item, read_existing(item))
  add_dead_letter(item.message, string.sub(data, 1, MAX_LETTER_BYTES), item.rid, is_own)
  if is_own then
    record_job(item)
    queue_ending(item.rid, 'invalid_request', item.message, item.param)
  end
end

function apply.ignore() end

local function remove_unread(tenant, entry)
  if tenant.has_unread == nil then tenant.has_unread = first_waiting(tenant, 'unread') ~= nil end
  if not tenant.has_unread then return end
  redis.call('ZREM', tenant.waiting, 'unread ' .. entry)
  index_if_capped(tenant)
end

local function take_in()
  local read = {}
  for i, item in ipairs(intake.items) do
    -- A large refused command comes with its start. Reading all of it would stall Redis.
    local fields
    if item.head then
      fields = redis.call('XDEL', COMMANDS, item.entry) == 1 and {'data', item.head}
    else
      fields = read_command(item.entry)
    end
    if fields then
      item.order = order_of(item.entry)
      if item.encoding then remove_unread(tenant_of(item.tenant), item.entry) end
      apply[item.action](item, data_of(fields))
      applied[#applied + 1] = item.entry
    end
    read[i] = item.entry
  end
  delete_applied()
  redis.call('XACK', COMMANDS, args.group, unpack(read))

  -- Aborts seen further down the stream. They stay there, for a job that is itself still unread.
  for _, item in ipairs(intake.early_aborts) do
    item.order = order_of(item.entry)
    abort_known(item)
  end
end
