#!lua flags=allow-oom
-- Lease a worker its share of the waiting jobs, and some that only need their ending.
-- Returns {now, whether it took a shutdown, whether it left jobs to others, all open jobs, claims}.
-- requires jobs
-- requires presence
local MAX_CLOSING, MAX_PASSED_OVER = 256, 16

local claims, held_back = {}, false
local takes_retry = args.takes_retry

local function describe(rid)
  local fields = redis.call('HGETALL', key('job', rid))
  claims[#claims + 1] = {rid, fields, redis.call('GET', key('tokens', rid)) or ''}
end

local function lease(lane, member)
  local rid = string.sub(member, ORDER_WIDTH + 1)
  if not dequeue(rid).place then
    return redis.call('ZREM', key('lane', lane), member)  -- its hash was evicted or deleted
  end
  local job = key('job', rid)
  redis.call('HSET', job, 'state', 'running', 'claim', args.claim, 'sequence', 0)
  if lane ~= 'closing' then
    redis.call('HSET', job, 'worker', args.name, 'attempt', (read_job(rid, 'losses').losses or 0) + 1)
  end
  redis.call('ZADD', key('leases'), NOW + args.lease_ms, rid)
  describe(rid)
end

-- Returns whether no overdue job is left in the lanes.
local function expire()
  for _, rid in ipairs(due('deadlines', MAX_CLOSING)) do
    local job = read_job(rid, 'place', 'message')
    if job.place then condemn(rid, 'expired', job.message) else dequeue(rid) end
  end
  return #due('deadlines', 1) == 0
end

-- Level the load over the workers that have room.
local function share()
  if args.greedy then return args.room end
  local total, workers = count_waiting() + args.load, 1
  for _, id in ipairs(live_workers()) do
    local other = redis.call('HMGET', key('worker', id), 'load', 'room')
    if id ~= args.worker and tonumber(other[2] or 0) > 0 then
      total, workers = total + other[1], workers + 1
    end
  end
  return math.min(args.room, math.ceil(total / workers) - args.load)
end

-- The lanes whose first job may start: none overtakes a shutdown.
local function open_lanes(shutdown)
  local lanes = {}
  for _, lane in ipairs(LANES) do
    local head = head_of(lane)
    if head and (not shutdown or head < shutdown) then lanes[#lanes + 1] = lane end
  end
  return lanes
end

-- The first lane, unless a later one has been passed over too often.
local function choose(lanes)
  local chosen = lanes[1]
  for i = 2, #lanes do
    local passed = redis.call('HINCRBY', key('meta'), 'passed:' .. lanes[i], 1)
    if passed > MAX_PASSED_OVER then chosen = lanes[i] end
  end
  redis.call('HDEL', key('meta'), 'passed:' .. chosen)
  return chosen
end

local function take_work()
  local most = math.min(args.room, args.reach)
  local shutdown, allowed, taken = head_of('shutdown'), most > 0 and math.min(most, share()) or 0, 0
  while true do
    local lanes = open_lanes(shutdown)
    if shutdown and #lanes == 0 then
      redis.call('ZREM', key('lane', 'shutdown'), shutdown)
      redis.call('HSET', SELF, 'shutdown', 1)
      wake('shutdown')
      return taken
    end
    -- One retried job at a time: if it kills this worker too, its old batch mates are elsewhere.
    if lanes[1] == 'retry' and not takes_retry then table.remove(lanes, 1) end
    if #lanes == 0 or taken >= allowed then
      held_back = #lanes > 0 and taken < most
      return taken
    end
    local lane = choose(lanes)
    takes_retry = takes_retry and lane ~= 'retry'
    lease(lane, head_of(lane))
    taken = taken + 1
  end
end

local function took_shutdown()
  return redis.call('HEXISTS', SELF, 'shutdown')
end

if args.repeated then
  -- The answer to this claim was lost on its way, so give it again.
  for _, rid in ipairs(claimed(function(claim) return claim == args.claim end)) do describe(rid) end
end
if #claims == 0 and is_present() then
  local fresh = expire()
  local taken = fresh and not args.draining and took_shutdown() == 0 and take_work() or 0
  redis.call('HSET', SELF, 'load', args.load + taken, 'room', args.room - taken)
  for _, member in ipairs(redis.call('ZRANGE', key('lane', 'closing'), 0, MAX_CLOSING - 1)) do
    lease('closing', member)
  end
  if head_of('closing') then wake('closing') end
end

local open = count_waiting() + redis.call('XLEN', COMMANDS) + redis.call('ZCARD', key('leases'))
  + redis.call('ZCARD', key('lane', 'closing'))
return {NOW, took_shutdown(), held_back and 1 or 0, open, claims}
