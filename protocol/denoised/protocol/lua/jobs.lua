-- The moves of a job between its states. Its hash holds:
--
--   state       submitted (recorded by a client, not yet taken in), waiting, running, or an ending
--   entry       the id of its command; `first` is the lowest order of any generate with its rid
--   data        the command as it came; `encoding`, `user`, `notify`, `created` and `traceparent`
--               are copied out
--   lane        its lane by priority; `place` is the lane it waits in now
--   claim       its owner's token, `<worker id>/<count>`; `worker` is that worker's name
--   sequence    the last write accepted under that claim
--   losses      workers lost; `attempt` is one more, from when it starts
--   company     the most retried jobs that may share a worker with it, itself included
--   checkpoint  what a new owner needs beside `tokens:<rid>`; `final` counts those tokens
--   abort       set when its owner has been told to abort it
--   verdict     aborted, or an error code with `message` and `param`: it ends without running
local MAX_DEAD, MAX_WAKES = 1000, 1000

local wakes = {}

local function add_wake(...)
  redis.call('XADD', key('wake'), 'MAXLEN', '~', MAX_WAKES, '*', ...)
end

-- One entry of a kind is enough, however many jobs a script moves.
local function wake(kind)
  if not wakes[kind] then add_wake('kind', kind) end
  wakes[kind] = true
end

local function bury(reason, data, rid)
  redis.call('XADD', key('dead'), 'MAXLEN', MAX_DEAD, '*',
    'reason', reason, 'data', data, 'rid', rid or '')
end

local function count_user(job, lane, change)
  if job.user and lane ~= 'closing' and redis.call('HINCRBY', key('users'), job.user, change) <= 0 then
    redis.call('HDEL', key('users'), job.user)
  end
end

local function line_up(job, lane, order)
  redis.call('ZADD', key('lane', lane), '0', order .. job.rid)
  count_user(job, lane, 1)
  wake(lane == 'closing' and 'closing' or 'work')
end

local function enqueue(job, lane)
  redis.call('HSET', key('job', job.rid), 'state', 'waiting', 'place', lane)
  line_up(job, lane, order_of(job.entry))
end

local function dequeue(rid)
  local job = read_job(rid, 'entry', 'place', 'user')
  redis.call('ZREM', key('deadlines'), rid)
  if job.place then
    redis.call('ZREM', key('lane', job.place), order_of(job.entry) .. rid)
    redis.call('HDEL', key('job', rid), 'place')
    count_user(job, job.place, -1)
  end
  return job
end

-- Any worker may write the ending of a job in the closing lane, however busy it is.
local function condemn(rid, verdict, message, param)
  local job = dequeue(rid)
  redis.call('HSET', key('job', rid), 'verdict', verdict, 'message', message or '', 'param', param or '')
  redis.call('HDEL', key('job', rid), 'data')
  enqueue(job, 'closing')
end

-- Take a job from its owner. If `max_attempts` is given, the owner counts as lost.
local function requeue(rid, max_attempts, company)
  local job = read_job(rid, 'state', 'entry', 'lane', 'user', 'losses', 'abort', 'verdict')
  redis.call('ZREM', key('leases'), rid)
  if job.state ~= 'running' then return end
  redis.call('HDEL', key('job', rid), 'claim', 'worker')
  if job.verdict then return enqueue(job, 'closing') end
  if job.abort then return condemn(rid, 'aborted') end
  if not max_attempts then return enqueue(job, job.losses and 'retry' or job.lane) end

  local losses = redis.call('HINCRBY', key('job', rid), 'losses', 1)
  if company then redis.call('HSET', key('job', rid), 'company', company) end
  if losses < max_attempts then return enqueue(job, 'retry') end
  local reason = 'The job has lost its worker ' .. losses .. ' times, the limit (max_attempts).'
  bury(reason, read_job(rid, 'data').data, rid)
  condemn(rid, 'internal', reason)
end

-- The running jobs whose claim passes a test. It reads every lease, so it is for rare paths.
local function claimed(test)
  local rids = {}
  for _, rid in ipairs(redis.call('ZRANGE', key('leases'), 0, -1)) do
    if test(read_job(rid, 'claim').claim or '') then rids[#rids + 1] = rid end
  end
  return rids
end

local function due(name, limit)
  return redis.call('ZRANGE', key(name), '-inf', NOW, 'BYSCORE', 'LIMIT', 0, limit)
end
