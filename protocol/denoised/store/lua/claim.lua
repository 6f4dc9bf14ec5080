#!lua flags=allow-oom
-- Lease a worker its share of the waiting jobs, and some that only need their ending.
-- `args` is a ClaimRequest, and it returns a ClaimResult with `jobs` as msgpack (`types.py`).
-- requires letters
-- requires jobs
-- requires memory
-- requires presence
-- requires commands
local MAX_ENDINGS, MAX_PASSED_OVER = 256, 16
local MAX_JOBS, MAX_BYTES = 512, 2 ^ 20  -- so that the script is short and its reply arrives soon
local SILENT_MS = 2000  -- a worker beats at least once a second

local claims, commands, bytes, held_back = {}, {}, 0, false
local leased, expiry = {}, string.format('%d', NOW + args.lease_ms)
local run_field  -- the HSET arguments that store Redis's run id, if it has one

local function read_claim(rid)
  local job = read_job(rid, 'place', 'user', 'entry', 'encoding', 'size', 'created', 'attempt',
    'losses', 'company', 'abort', 'checkpoint', 'verdict', 'message', 'param', 'traceparent',
    'state', 'route', 'settings', 'event_bytes', 'tenant', 'estimate')
  if job.losses then
    job.is_last_attempt = job.losses + 1 >= args.max_attempts
    job.company = tonumber(job.company) or MAX_JOBS
  end
  return job
end

local function add_to_reply(job)
  -- Lua would copy and hash all of a long command. A job that will not run has none.
  local is_long = job.size and not job.verdict
  local data = not is_long and redis.call('HGET', key('job', job.rid), 'data') or ''
  commands[#commands + 1] = not is_long and #data <= MAX_SHORT_BYTES and data
  job.tokens = job.checkpoint and (redis.call('GET', key('tokens', job.rid)) or '')
  bytes = bytes + (is_long and job.size or #data) + #(job.tokens or '')
  job.size, job.place, job.user, job.state, job.route, job.estimate = nil, nil, nil, nil, nil, nil
  claims[#claims + 1] = job
end

-- Lease a job to this worker, in its tenant's turn if one is given. The caller removes it from its lane.
local function lease(job, lane, tenant)
  -- Its hash was evicted or deleted, or it has moved on and left this entry behind.
  if job.state ~= 'waiting' or not job.place or lane_of(job) ~= lane then return end
  local record = key('job', job.rid)
  run_field = run_field or (server_run() and {'run', server_run()} or {})
  if lane == 'closing' then
    redis.call('HSET', record, 'state', 'running', 'claim', args.claim, 'sequence', '0',
      unpack(run_field))
  else
    job.attempt = job.losses and tostring(job.losses + 1) or '1'
    local more = tenant and {'charge', charge_turn(tenant, lane, job), 'turn', lane, unpack(run_field)}
    redis.call('HSET', record, 'state', 'running', 'claim', args.claim, 'sequence', '0',
      'worker', args.name, 'attempt', job.attempt, 'settings', job.settings or args.settings,
      'starter', job.settings and '' or args.claim, unpack(more or run_field))
  end
  redis.call('HDEL', record, 'place', 'route')
  count_user(job, lane, -1)
  leased[#leased + 1] = job.rid
  add_to_reply(job)
end

-- Before the jobs leave their lanes, so that a torn write leaves them in one or the other.
local function record_leases()
  if #leased == 0 then return end
  local scored = {}
  for i, rid in ipairs(leased) do scored[2 * i - 1], scored[2 * i] = expiry, rid end
  redis.call('ZADD', key('leases'), unpack(scored))
  redis.call('ZREM', key('deadlines'), unpack(leased))
  leased = {}
end

-- Returns whether no overdue job is left in the lanes.
local function expire()
  local overdue = due('deadlines', MAX_ENDINGS)
  for _, rid in ipairs(overdue) do
    local job = read_job(rid, 'place', 'message')
    if job.place then queue_ending(rid, 'expired', job.message) else dequeue(rid) end
  end
  if #overdue == MAX_ENDINGS then wake('closing') end
  return #overdue < MAX_ENDINGS
end

-- How many jobs this worker should take to level the load over the responsive workers with room.
local function share(waiting)
  if args.greedy then return args.room end
  local total, workers = waiting + args.load, 1
  for _, id in ipairs(live_workers()) do
    if id ~= args.worker then
      local load, room, beat = unpack(redis.call('HMGET', key('worker', id), 'load', 'room', 'beat'))
      if tonumber(room or 0) > 0 and NOW - beat < SILENT_MS then
        total, workers = total + load, workers + 1
      end
    end
  end
  return math.min(args.room, math.ceil(total / workers) - args.load)
end

-- Its level stays, since tenants' accounts keep their service in it.
local function drop_routed_lane(lane)
  routed = string.gsub(routed, lane .. ' ', '')
  redis.call('HDEL', key('meta'), 'passed:' .. lane, 'routed')
  if routed ~= '' then redis.call('HSET', key('meta'), 'routed', routed) end
end

-- The lanes that this worker may take from, how many jobs wait in its routed ones, and how many in
-- all routed ones. If no worker has a lane's profile any more, any may take from it.
local function own_lanes()
  if not routed then return LANES, 0, 0 end
  local served, lanes, own, all = {}, {}, 0, 0
  for _, peer in ipairs(serving_workers()) do served[peer.profile] = true end
  for _, lane in ipairs(LANES) do
    local profile = string.match(lane, '@(.+)')
    local count = profile and redis.call('ZCARD', key('lane', lane)) or 0
    all = all + count
    if profile and count == 0 then
      drop_routed_lane(lane)
    elseif profile == args.profile or not served[profile] then
      lanes[#lanes + 1], own = lane, own + count
    end
  end
  return lanes, own, all
end

local shutdown  -- the order of the oldest shutdown command. No later job starts before it

-- A lane's "front" has the members that this claim has `taken`, the `member` that is next, if any,
-- and with turns its `tenant`.
local function advance(front)
  front.job, front.member, front.tenant = nil, nil, nil
  if has_turns(front.lane) then return find_turn(front, shutdown) end
  local head = redis.call('ZRANGE', key('lane', front.lane), #front.taken, #front.taken)[1]
  front.member = head and (not shutdown or head < shutdown) and head or nil
end

local function fronts(lanes)
  local found = {}
  for _, lane in ipairs(lanes) do
    local front = {lane = lane, taken = {}, skipped = '0'}
    advance(front)
    found[#found + 1] = front.member and front
  end
  return found
end

local function next_in(front)
  front.job = front.job or read_claim(string.sub(front.member, ORDER_WIDTH + 1))
  return front.job
end

-- This worker's jobs, how many of them are retried, and how many retried ones it may hold.
local load, retried, max_retried = args.load, args.retried, args.max_retried
local reserved = args.reserved  -- of Redis's memory, for their events
local wants_memory = false
local alone = false  -- it takes no more jobs: it runs a job's last attempt, or is emptying for one

-- A last attempt needs an empty worker. The one with the lowest id lets its batch run out for it.
local function is_chosen_to_idle()
  for _, id in ipairs(live_workers()) do
    if id < args.worker then return false end
  end
  return true
end

-- A retried job shares its worker with few other retried ones. A last attempt shares it with no
-- job at all, so that no job is ended by another's crash.
local function may_start(front)
  if alone or not front.member then return false end
  if string.sub(front.lane, 1, #'retry') ~= 'retry' then return true end
  local job = next_in(front)
  if not job.is_last_attempt then
    return retried < math.min(max_retried, job.company or MAX_JOBS)
  end
  alone = load > 0 and (job.route ~= nil or is_chosen_to_idle())  -- these lanes are asked first
  return load == 0
end

-- The first of these fronts, unless a later lane has been passed over too often.
-- `cleared` means that a lane's count of those times is known to be zero.
local function choose(open)
  local chosen = open[1]
  for i = 2, #open do
    open[i].cleared = false
    local passed = redis.call('HINCRBY', key('meta'), 'passed:' .. open[i].lane, 1)
    if passed > MAX_PASSED_OVER then chosen = open[i] end
  end
  if not chosen.cleared then redis.call('HDEL', key('meta'), 'passed:' .. chosen.lane) end
  chosen.cleared = true
  return chosen
end

-- `all` are the fronts of all lanes, in any of which the job's tenant may be next too.
local function start(front, all)
  local job, tenant = next_in(front), front.tenant
  load, reserved = load + 1, reserved + (job.event_bytes or 0)
  if job.losses then
    retried, max_retried = retried + 1, math.min(max_retried, job.company)
  end
  if job.is_last_attempt then
    alone = true
    wake('work')  -- another worker may have been making room for it
  end
  lease(job, front.lane, tenant)
  front.taken[#front.taken + 1] = front.member
  if tenant then end_turn(front) end
  for _, other in ipairs(all) do
    if other == front or tenant and tenant.max_running and other.tenant == tenant then advance(other) end
  end
end

local took_shutdown = redis.call('HEXISTS', SELF, 'shutdown')

local function take_shutdown()
  took_shutdown = 1
  redis.call('ZREM', key('lane', 'shutdown'), shutdown)
  redis.call('HSET', SELF, 'shutdown', 1)
  wake('shutdown')
end

-- If Redis evicts keys, a job starts only if all the running ones can then write all their events.
-- One that would never fit runs when no other does.
local function memory_check()
  local spare, others = bytes_below(PAUSE_AT) or math.huge, 0
  for _, id in ipairs(spare < math.huge and live_workers() or {}) do
    if id ~= args.worker then others = others + (redis.call('HGET', key('worker', id), 'reserved') or 0) end
  end
  return function(job)
    local taken = others + reserved
    return spare >= taken + (job.event_bytes or 0) or (taken == 0 and spare >= 0)
  end
end

-- Returns how many jobs still wait.
local function claim_jobs()
  shutdown = head_of('shutdown')
  local waiting = count_waiting()
  local most = math.min(args.room, args.max_new)
  local names, own_routed, all_routed = own_lanes()
  if not shutdown and (waiting == 0 or most == 0) then return waiting end

  local fair = most > 0 and waiting > 0 and math.max(0, share(waiting - all_routed)) or 0
  local allowed = math.min(most, fair + own_routed)
  local lanes, taken = fronts(names), 0
  local fits_memory = memory_check()
  while true do
    local open = {}
    for _, front in ipairs(lanes) do open[#open + 1] = may_start(front) and front or nil end
    if #open == 0 then break end
    if taken == allowed then
      held_back = taken < most
      break
    elseif taken == MAX_JOBS or bytes > MAX_BYTES then
      wake('work')
      break
    end
    local front = choose(open)
    wants_memory = not fits_memory(next_in(front))
    if wants_memory then break end
    start(front, lanes)
    taken = taken + 1
  end

  record_leases()
  local emptied = true
  for _, front in ipairs(lanes) do
    -- By name, not by rank, so that a replayed write removes no other job. See `recover`.
    if front.taken[1] then redis.call('ZREM', key('lane', front.lane), unpack(front.taken)) end
    emptied = emptied and not front.member
  end
  save_tenants()
  if shutdown and emptied then take_shutdown() end
  return waiting - taken
end

-- Lease jobs that will not run (aborted, expired or refused), so that this worker ends them.
local function claim_endings()
  local members = redis.call('ZRANGE', key('lane', 'closing'), 0, MAX_ENDINGS - 1)
  if #members == 0 then return end
  for _, member in ipairs(members) do
    lease(read_claim(string.sub(member, ORDER_WIDTH + 1)), 'closing')
  end
  record_leases()
  redis.call('ZREM', key('lane', 'closing'), unpack(members))
  if #members == MAX_ENDINGS then wake('closing') end
end

-- New commands, whose jobs may start in this same call. Others are woken only for what is left.
if intake then
  wakes.work = true  -- as if already sent, so that `take_in` sends none
  take_in()
  wakes.work = nil
end
if args.repeated then
  -- The answer to this claim was lost on its way, so give it again.
  for _, rid in ipairs(jobs_with_claim(function(claim) return claim == args.claim end)) do
    add_to_reply(read_claim(rid))
  end
end
local left  -- jobs that still wait
if #claims == 0 and is_present() then
  if expire() and not args.draining and took_shutdown == 0 then left = claim_jobs() end
  redis.call('HSET', SELF, 'load', load, 'room', alone and 0 or args.room + args.load - load,
    'reserved', reserved, 'wants_memory', wants_memory and 1 or 0)
  if args.takes_endings then claim_endings() end
end
left = left or count_waiting()
if intake and left > 0 then wake('work') end

local open = args.burst and left + redis.call('XLEN', COMMANDS)
  + redis.call('ZCARD', key('leases')) + redis.call('ZCARD', key('lane', 'closing'))
return {cmsgpack.pack(claims), commands, NOW, took_shutdown, held_back and 1 or 0, left, open or 0}
