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
local CHARGE_SCALE = 1024  -- a charge is stored as a whole number, which is quicker to spell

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

local function write_turn(tenant, lane, mode)
  local service = tenant.account[lane]
  redis.call('ZADD', key('turns', lane), mode, service.served + service.pending, tenant.name)
end

local function remove_turn(tenant, lane)
  tenant.has_turn[lane] = nil
  redis.call('ZREM', key('turns', lane), tenant.name)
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

local function count_running(tenant, rid)
  if tenant.max_running then redis.call('ZADD', tenant.running, NOW, rid) end
end

-- Give a turn to a tenant that has a job in the lane, unless it has one or may start no job.
local function add_turn(tenant, lane)
  if tenant.has_turn[lane] then return end
  local turns = key('turns', lane)
  tenant.has_turn[lane] = redis.call('ZSCORE', turns, tenant.name)
  if tenant.has_turn[lane] or is_at_max_running(tenant) then return end
  local level, first = level_of(lane), redis.call('ZRANGE', turns, '0', '0')[1]
  -- A tenant whose estimates were too high can be below the level.
  local least = first and service_of(tenant_of(first), lane).served
  if least and least < level - 1 then level = least end
  -- A tiny step, so that tenants who come at the same level go in order of arrival.
  set_level(lane, level + math.max(1e-6, level * 2 ^ -50))
  local service = service_of(tenant, lane)
  service.served = math.max(service.served, levels[lane])
  save_account(tenant)
  write_turn(tenant, lane, 'NX')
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
  index_if_capped(tenant)
  add_turn(tenant, lane)
end

local function remove_waiting(tenant, lane, member)
  redis.call('ZREM', tenant.waiting, lane .. ' ' .. member)
  index_if_capped(tenant)
  if not first_waiting(tenant, lane) then remove_turn(tenant, lane) end
end

-- A script that starts or ends many jobs writes each tenant's changes once, in `save_tenants`.
local changed = {}

local function changes_of(tenant)
  if not tenant.changes then
    changed[#changed + 1], tenant.changes = tenant, {taken = {}, last_taken = {}, settled = {}}
  end
  return tenant.changes
end

local function save_tenants()
  for _, tenant in ipairs(changed) do
    local changes = tenant.changes
    tenant.changes = nil
    if changes.taken[1] then
      redis.call('ZREM', tenant.waiting, unpack(changes.taken))
      index_if_capped(tenant)
    end
    if tenant.account then save_account(tenant) end
    for lane in pairs(changes.settled) do write_turn(tenant, lane, 'XX') end
    if tenant.max_running and next(changes.settled) then restore_turns(tenant) end
  end
  changed = {}
end

-- Set a front's `member` to the lane's one whose turn it is, and its `tenant`. That member must be
-- older than `limit`, if given. `front.skipped` counts the leading tenants that have no such job.
local function find_turn(front, limit)
  local lane = front.lane
  while true do
    local name = redis.call('ZRANGE', key('turns', lane), front.skipped, front.skipped)[1]
    if not name then return end
    local tenant = tenant_of(name)
    local after = tenant.changes and tenant.changes.last_taken[lane] or lane .. ' '
    local found = is_at_max_running(tenant) and {}
      or redis.call('ZRANGE', tenant.waiting, '(' .. after, '(' .. lane .. '!', 'BYLEX', 'LIMIT', '0', '2')
    local member = found[1] and string.sub(found[1], #lane + 2)
    if not member then
      remove_turn(tenant, lane)
    elseif limit and member > limit then
      front.skipped = tostring(front.skipped + 1)
    else
      front.member, front.tenant, front.indexed, front.is_last = member, tenant, found[1], not found[2]
      return
    end
  end
end

-- Charge a tenant for the tokens that a job is likely to take. Returns the job's `charge`.
local function charge_turn(tenant, lane, job)
  local service = service_of(tenant, lane)
  local tokens = (job.estimate or DEFAULT_ESTIMATE) * (tenant.account.ratio or 1)
  local charge = math.ceil(math.max(1, tokens) * CHARGE_SCALE / tenant.weight)
  if service.served > level_of(lane) then set_level(lane, service.served) end
  service.pending = service.pending + charge / CHARGE_SCALE
  count_running(tenant, job.rid)
  return string.format('%d', charge)
end

-- Move on from the member that `find_turn` gave.
local function end_turn(front)
  local tenant, lane = front.tenant, front.lane
  local changes = changes_of(tenant)
  changes.taken[#changes.taken + 1], changes.last_taken[lane] = front.indexed, front.indexed
  if front.is_last then return remove_turn(tenant, lane) end
  service_of(tenant, lane)
  write_turn(tenant, lane, 'XX')
end

-- Stop counting a job as running, and replace its charge with the tokens that it has taken.
local function settle_turn(job, tokens)
  local tenant = tenant_of(job.tenant)
  if tenant.max_running then redis.call('ZREM', tenant.running, job.rid) end
  if not job.charge then return end
  local service = service_of(tenant, job.turn)
  service.served = service.served + tokens / tenant.weight
  service.pending = math.max(0, service.pending - job.charge / CHARGE_SCALE)
  changes_of(tenant).settled[job.turn] = true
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
