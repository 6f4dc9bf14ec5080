-- A job's changes of state, and its recovery after a restart. Its hash holds:
--
--   state       submitted (recorded by a client, not yet taken in), waiting, running, or an ending
--   entry       the id of its command; `first` is the lowest order of any generate with its rid
--   data        the command as it came; `encoding`, `user`, `notify`, `created` and `traceparent`
--               are copied out. A long one has its `size`, so that a claim need not read it
--   tenant      its tenant's name; in layout 1 it may have none, and is then the default tenant's
--   estimate    its tokens, as guessed from its command; `prepaid` of them count against its tenant's
--               `tokens_per_minute` so far
--   charge      its part of its tenant's pending service in the lane `turn`, while it counts as
--               running; see `turns.lua`
--   digest      a hash of what the command asks for; another under the same rid is a conflict
--   calls       the tokens of the latest submit calls that named it, each followed by a space
--   overtaken   the order of an abort that was taken in before its submit
--   unchecked   set if its submit could not see Redis's memory
--   lane        its lane by priority; `place` is the lane it waits in now, and `route` the
--               profile of the workers that it waits for, if only those can serve it
--   event_bytes the most memory that its events should take
--   deadline    when it expires unless it has started
--   settings    the defaults of its first worker, which later ones use too; `starter` is that claim
--   run         Redis's run id when its owner was last heard from
--   claim       its owner's token, `<worker id>/<count>`; `worker` is that worker's name
--   sequence    the last write accepted under that claim
--   losses      workers lost; `attempt` is one more, from when it starts
--   spared      workers lost together with Redis, which cost it no attempt
--   company     the most retried jobs that may share a worker with it, itself included
--   last        the id of its last published event, a space, and `final` as it was then
--   checkpoint  what a new owner needs beside `tokens:<rid>`; `final` counts those tokens
--   abort       set when its owner has been told to abort it
--   forget      set if it is to be erased as it ends
--   verdict     aborted, or an error code with `message` and `param`: it ends without running
-- requires turns
-- requires usage

-- Recovery after a restart of Redis
--
-- A Redis that is killed while it appends to its file can leave part of a script's writes there.
-- Redis 7 and Valkey skip that part when they start, but replay it at the restart after that,
-- beside the writes that replaced it. Writing a job's keys again, whole, overrules that part.
local WRITTEN_BY_PUBLISH = {'state', 'data', 'checkpoint', 'final', 'sequence', 'message',
  'traceparent', 'settings', 'last', 'event_bytes', 'estimate', 'prepaid', 'charge', 'turn'}
local REWRITTEN_TTL_MS = 600000

local this_run

local function server_run()
  if this_run == nil then this_run = server_info('server', 'run_id') or false end
  return this_run
end

-- Deleting what is not there would not reach the file, so it is first made to exist.
local function rewrite_string(name, value)
  redis.call('SET', name, value or '')
  if not value then redis.call('DEL', name) end
end

-- Up to the id `last`, and without the entries whose ids are keys of `dropped`.
local function rewrite_stream(name, dropped, last)
  local entries = redis.pcall('XRANGE', name, '-', last or '+')
  if entries.err then return end  -- a stray key of another type
  local expires = redis.call('PEXPIRETIME', name)
  rewrite_string(name, nil)
  for _, entry in ipairs(entries) do
    if not dropped[entry[1]] then redis.call('XADD', name, entry[1], unpack(entry[2])) end
  end
  if expires > 0 then redis.call('PEXPIREAT', name, expires) end
end

-- Nil if it is unknown, since a worker of the first release has published after `last`.
local function last_published(job)
  if not job.checkpoint then return '0-1' end
  return string.match(job.last or '', '(.+) ' .. job.final .. '$')
end

local function rewrite_job(rid)
  local job = read_job(rid, 'notify', 'tenant', unpack(WRITTEN_BY_PUBLISH))
  for _, field in ipairs(WRITTEN_BY_PUBLISH) do
    redis.call('HSET', key('job', rid), field, job[field] or '')
    if not job[field] then redis.call('HDEL', key('job', rid), field) end
  end
  rewrite_usage(job.tenant)
  if job.charge then count_running(tenant_of(job.tenant), rid) end
  -- If no worker was there between two restarts, the torn part has been replayed already.
  local tokens = {}
  for token in string.gmatch(redis.call('GET', key('tokens', rid)) or '', '%d+ ') do
    if #tokens < tonumber(job.final or 0) then tokens[#tokens + 1] = token end
  end
  rewrite_string(key('tokens', rid), tokens[1] and table.concat(tokens))
  rewrite_stream(key('reply', rid), {}, last_published(job))
  if job.notify and redis.call('GET', key('rewritten', job.notify)) ~= server_run() then
    -- Writing a feed again would delete its consumer groups.
    local groups = redis.pcall('XINFO', 'GROUPS', key('done', job.notify))
    if not groups[1] and string.find(groups.err or 'no such key', 'no such key') then
      rewrite_stream(key('done', job.notify), {})
    end
    redis.call('SET', key('rewritten', job.notify), server_run(), 'PX', REWRITTEN_TTL_MS)
  end
end

-- `run` is the job's field of that name. Returns whether Redis has restarted since.
local function recover(rid, run)
  if not run or not server_run() or run == server_run() then return false end
  rewrite_job(rid)
  redis.call('HSET', key('job', rid), 'run', server_run())
  return true
end

-- State changes
local MAX_SPARED = 10  -- a job that brings down the whole machine must still end

-- Counts are set, not incremented, so that a replayed write does no harm. See `recover`.
local function count_user(job, lane, change)
  if not job.user or lane == 'closing' then return end
  local count = (redis.call('HGET', key('users'), job.user) or 0) + change
  if count > 0 then return redis.call('HSET', key('users'), job.user, count) end
  redis.call('HDEL', key('users'), job.user)
end

local function add_to_lane(job, lane, order)
  redis.call('ZADD', key('lane', lane), '0', order .. job.rid)
  if has_turns(lane) then add_waiting(tenant_of(job.tenant), lane, order .. job.rid) end
  count_user(job, lane, 1)
  wake(lane == 'closing' and 'closing' or 'work')
end

local function enqueue(job, base_lane, route)
  local lane = lane_of({place = base_lane, route = route})
  if has_turns(lane) then
    settle_turn(job, 0)
    save_tenants()
    redis.call('HDEL', key('job', job.rid), 'charge', 'turn')
  end
  redis.call('HSET', key('job', job.rid), 'state', 'waiting', 'place', base_lane)
  if route then
    redis.call('HSET', key('job', job.rid), 'route', route)
    if not string.find(routed or '', lane, 1, true) then
      routed = (routed or '') .. lane .. ' '
      redis.call('HSET', key('meta'), 'routed', routed)
    end
  end
  add_to_lane(job, lane, order_of(job.entry))
end

local function dequeue(rid)
  local job = read_job(rid, 'entry', 'place', 'route', 'user', 'tenant')
  redis.call('ZREM', key('deadlines'), rid)
  if job.place then
    local lane, member = lane_of(job), order_of(job.entry) .. rid
    redis.call('ZREM', key('lane', lane), member)
    if has_turns(lane) then remove_waiting(tenant_of(job.tenant), lane, member) end
    redis.call('HDEL', key('job', rid), 'place', 'route')
    count_user(job, job.place, -1)
  end
  return job
end

-- End a job without running it. It goes to the lane `closing`, from which any worker writes its
-- ending, however busy that worker is.
local function queue_ending(rid, end_as, message, param)
  local job = dequeue(rid)
  redis.call('HSET', key('job', rid), 'verdict', end_as, 'message', message or '', 'param', param or '')
  redis.call('HDEL', key('job', rid), 'data')
  enqueue(job, 'closing')
end

-- Take a job from its owner. If `how.max_attempts` is given, the owner counts as lost, unless it
-- was `how.silent` and has not been heard from since Redis restarted.
local function requeue(rid, how)
  local job = read_job(rid, 'state', 'entry', 'lane', 'user', 'losses', 'abort', 'verdict', 'run',
    'spared', 'tenant', 'charge', 'turn')
  redis.call('ZREM', key('leases'), rid)
  if job.state ~= 'running' then return end
  local restarted = recover(rid, job.run)
  redis.call('HDEL', key('job', rid), 'claim', 'worker')
  if job.verdict then return enqueue(job, 'closing') end
  if job.abort then return queue_ending(rid, 'aborted') end
  local spared = restarted and how.silent and tonumber(job.spared or 0) < MAX_SPARED
  if spared then redis.call('HSET', key('job', rid), 'spared', (job.spared or 0) + 1) end
  if spared or not how.max_attempts then
    return enqueue(job, job.losses and 'retry' or job.lane, how.route)
  end

  local losses = (job.losses or 0) + 1
  redis.call('HSET', key('job', rid), 'losses', losses)
  if how.max_retried then redis.call('HSET', key('job', rid), 'company', how.max_retried) end
  if losses < how.max_attempts then return enqueue(job, 'retry') end
  local reason = 'The job has lost its worker ' .. losses .. ' times, the limit (max_attempts).'
  add_dead_letter(reason, read_job(rid, 'data').data, rid, true)
  queue_ending(rid, 'internal', reason)
end

-- The running jobs whose claim passes a test. It reads every lease, so it is for rare paths.
local function jobs_with_claim(test)
  local rids = {}
  for _, rid in ipairs(redis.call('ZRANGE', key('leases'), 0, -1)) do
    if test(read_job(rid, 'claim').claim or '') then rids[#rids + 1] = rid end
  end
  return rids
end

local function due(name, limit)
  return redis.call('ZRANGE', key(name), '-inf', NOW, 'BYSCORE', 'LIMIT', 0, limit)
end
