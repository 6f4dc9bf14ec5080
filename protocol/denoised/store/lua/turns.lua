-- Fair turns: in a lane by priority, the next job is the oldest of the tenant with the least service.
-- This is the virtual token counter of Sheng et al. (OSDI 2024), with weights.
--
-- Service is tokens divided by the tenant's weight. It is `served` for jobs that have ended, plus
-- `pending` for those that run. Without that estimate one claim would fill a batch from one tenant.
-- A lane's `level` follows the `served` of the tenants whose jobs start. A tenant that gets a turn
-- after having had none is raised to that level, so idle time earns it nothing.
--
-- A job counts as running from its turn until it ends or must wait for a turn again. So in `retry`,
-- which serves by arrival, it keeps its place under `max_running`.
-- requires tenants
-- requires wakes
local DEFAULT_ESTIMATE = 256  -- for a job that was stored in layout 1

local levels = {}

local function level_of(lane)
  levels[lane] = levels[lane] or tonumber(redis.call('HGET', key('meta'), 'level:' .. lane) or 0)
  return levels[lane]
end

local function set_level(lane, level)
  levels[lane] = level
  redis.call('HSET', key('meta'), 'level:' .. lane, level)
end

local function service_of(tenant, lane)
  local account = account_of(tenant)
  if not account[lane] then  -- it is new, or has expired
    local score = redis.call('ZSCORE', key('turns', lane), tenant.name)
    account[lane] = {served = tonumber(score or level_of(lane)), pending = 0}
  end
  return account[lane]
end

local function save_service(tenant, lane, mode)
  local service = tenant.account[lane]
  save_account(tenant)
  redis.call('ZADD', key('turns', lane), mode, service.served + service.pending, tenant.name)
end

local function is_at_max_running(tenant)
  while tenant.max_running and redis.call('ZCARD', tenant.running) >= tenant.max_running do
    -- A job whose hash was deleted never ends, and so would keep its place for ever.
    local oldest = redis.call('ZRANGE', tenant.running, '0', '0')[1]
    if not oldest or redis.call('HGET', key('job', oldest), 'charge') then return true end
    redis.call('ZREM', tenant.running, oldest)
  end
  return false
end

-- Give a turn to a tenant that has a job in the lane, unless it has one or may start no job.
local function add_turn(tenant, lane)
  local turns = key('turns', lane)
  if redis.call('ZSCORE', turns, tenant.name) or is_at_max_running(tenant) then return end
  local level, first = level_of(lane), redis.call('ZRANGE', turns, '0', '0')[1]
  -- A tenant whose estimates were too high can be below the level.
  local least = first and service_of(tenant_of(first), lane).served
  if least and least < level - 1 then level = least end
  -- A tiny step, so that tenants who come at the same level go in order of arrival.
  set_level(lane, level + math.max(1e-6, level * 2 ^ -50))
  local service = service_of(tenant, lane)
  service.served = math.max(service.served, levels[lane])
  save_service(tenant, lane, 'NX')
  wake('work')
end

-- For when a tenant may have come below its `max_running`.
local function restore_turns(tenant)
  for _, lane in ipairs(LANES) do
    if has_turns(lane) and first_waiting(tenant, lane) then add_turn(tenant, lane) end
  end
end

local function add_waiting(tenant, lane, member)
  redis.call('ZADD', tenant.waiting, '0', lane .. ' ' .. member)
  add_turn(tenant, lane)
end

local function remove_waiting(tenant, lane, member)
  redis.call('ZREM', tenant.waiting, lane .. ' ' .. member)
  if not first_waiting(tenant, lane) then redis.call('ZREM', key('turns', lane), tenant.name) end
end

-- The lane's member whose turn it is, and its tenant. It must be older than `limit`, if given.
-- `front.skipped` counts the leading tenants that have no such job.
local function next_turn(front, limit)
  local turns = key('turns', front.lane)
  while true do
    local name = redis.call('ZRANGE', turns, front.skipped, front.skipped)[1]
    if not name then return end
    local tenant = tenant_of(name)
    local member = not is_at_max_running(tenant) and first_waiting(tenant, front.lane)
    if not member then
      redis.call('ZREM', turns, name)
    elseif limit and member > limit then
      front.skipped = front.skipped + 1
    else
      return member, tenant
    end
  end
end

-- Count a job as running, and charge its tenant for the tokens that it is likely to take.
local function charge_turn(tenant, lane, job)
  local service = service_of(tenant, lane)
  local tokens = (job.estimate or DEFAULT_ESTIMATE) * (tenant.account.ratio or 1)
  local charge = math.max(1, tokens) / tenant.weight
  redis.call('HSET', key('job', job.rid), 'charge', charge, 'turn', lane)
  redis.call('ZADD', tenant.running, NOW, job.rid)
  if service.served > level_of(lane) then set_level(lane, service.served) end
  service.pending = service.pending + charge
  save_service(tenant, lane, 'XX')
end

-- Stop counting a job as running, and replace its charge with the tokens that it has taken.
local function settle_turn(job, tokens)
  local tenant = tenant_of(job.tenant)
  redis.call('ZREM', tenant.running, job.rid)
  if not job.charge then return end
  local service = service_of(tenant, job.turn)
  service.served = service.served + tokens / tenant.weight
  service.pending = math.max(0, service.pending - job.charge)
  save_service(tenant, job.turn, 'XX')
  if tenant.max_running then restore_turns(tenant) end
end

-- The same for a job that has ended, which also settles with `tokens_per_minute`.
local function settle_ending(job, status, tokens)
  local tenant = tenant_of(job.tenant)
  if status == 'finished' and job.charge and job.estimate then
    local account, ratio = account_of(tenant), tokens / math.max(1, tonumber(job.estimate))
    account.ratio = account.ratio and account.ratio + (ratio - account.ratio) / 4 or ratio
  end
  settle_turn(job, math.max(1, tokens))
  if tenant.tokens_per_minute then spend(tenant, tokens - (job.prepaid or 0)) end
end
