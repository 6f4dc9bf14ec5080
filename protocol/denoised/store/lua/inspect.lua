#!lua flags=no-writes
-- Returns a JobRecord (`types.py`) for each of `args.rids`.
-- requires tenants
local unread = redis.call('XLEN', COMMANDS)
local before, waiting = {}, 0
for _, lane in ipairs(LANES) do
  before[lane], waiting = waiting, waiting + redis.call('ZCARD', key('lane', lane))
end

-- The tenant's older jobs, and an estimate of the others': one of each tenant for each of its own.
local function ahead_in_turns(tenant, lane, member)
  local function rank(name) return redis.call('ZRANK', tenant.waiting, name) end
  local place = rank(lane .. ' ' .. member)
  if not place then return nil end  -- it has not been indexed yet
  local first = rank(lane .. ' ' .. first_waiting(tenant, lane))
  local last = rank(redis.call('ZRANGE', tenant.waiting, '(' .. lane .. '!', '-', 'BYLEX', 'REV',
    'LIMIT', 0, 1)[1])
  local others = redis.call('ZCARD', key('lane', lane)) - (last - first + 1)
  local turns, own = key('turns', lane), place - first
  local turn = redis.call('ZRANK', turns, tenant.name)
  local rivals = redis.call('ZCARD', turns) - (turn and 1 or 0)
  return own + math.max(0, math.min(others, (turn or 0) + own * rivals))
end

local function ahead_in_lanes(job)
  if job.place == 'closing' then return 0 end
  local lane, member = lane_of(job), order_of(job.entry) .. job.rid
  local ahead = has_turns(lane) and ahead_in_turns(tenant_of(job.tenant), lane, member)
  return (before[lane] or 0) + (ahead or redis.call('ZRANK', key('lane', lane), member) or 0)
end

local function awaited_by(job)
  if job.place == 'closing' then return 'ending' end
  local tenant = tenant_of(job.tenant)
  local limit = has_turns(job.place) and tenant.max_running
  if limit == 0 then return 'paused' end
  if limit and redis.call('ZCARD', tenant.running) >= limit then return 'max_running' end
  return job.route and 'suitable_worker' or job.place == 'retry' and 'takeover' or 'turn'
end

return each(args.rids, function(rid)
  local job = read_job(rid, 'state', 'entry', 'place', 'route', 'unread', 'final', 'attempt',
    'worker', 'digest', 'tenant', 'lane', 'last')
  local state, ahead, last, waits_for = job.state or 'unknown', 0, nil, false
  if state == 'waiting' then
    state, ahead, waits_for = 'queued', ahead_in_lanes(job), awaited_by(job)
  elseif state == 'submitted' and read_command(job.entry) then
    state, ahead, waits_for = 'queued', waiting + math.min(job.unread, unread - 1), 'intake'
  elseif state == 'submitted' then
    state = 'unknown'
  elseif state == 'running' then
    local lease = redis.call('ZSCORE', key('leases'), rid)
    waits_for = lease and tonumber(lease) <= NOW and 'takeover'
  elseif ENDED[state] then
    -- A stray key of another type must not fail the other items.
    last = redis.pcall('XREVRANGE', key('reply', job.rid), '+', '-', 'COUNT', 1)[1]
  end
  local progress_ms = string.match(last and last[1] or job.last or '', '^%d+')
  return {
    state, ahead, tonumber(job.final) or 0, tonumber(job.attempt) or 0, job.worker or false,
    last and last[1] or false, unread, job.digest or false,
    state ~= 'unknown' and (job.tenant or DEFAULT_TENANT), job.lane or false, waits_for,
    progress_ms and math.max(0, NOW - progress_ms) or false,
  }
end)
