-- A tenant's settings, its account, and its limits on new jobs.
--
-- `waiting:<tenant>` is an index of the lanes that have turns. Its members all have score 0, and are
-- a lane's name, a space, and that lane's member. A job still in `commands` is `unread <entry id>`.
--
-- An account holds:
--
--   spent     tokens that count against `tokens_per_minute`, as of the time `spent_at`
--   ratio     of its recent jobs' tokens to their estimates
--   <lane>    its `served` and `pending` service in that lane; see `turns.lua`
local ACCOUNT_TTL_MS = 3600000
local BY_PRIORITY = {high = true, normal = true, low = true}
local WAITING_RETRY_MS = 1000  -- nothing says when a waiting job will start

local tenants = {}

-- Its settings, with its `name` and the names of its two sets of jobs.
local function tenant_of(name)
  name = name or DEFAULT_TENANT
  local tenant = tenants[name]
  if not tenant then
    local settings = redis.call('HGET', key('settings'), name)
    tenant = settings and cjson.decode(settings) or {weight = 1}
    tenant.name, tenant.waiting, tenant.running = name, key('waiting', name), key('running', name)
    tenant.has_turn = {}  -- the lanes in which this script has seen it have one
    tenants[name] = tenant
  end
  return tenant
end

-- The lanes by priority have turns, routed or not. The others serve by arrival.
local function has_turns(lane)
  return (BY_PRIORITY[lane] or BY_PRIORITY[string.match(lane, '^%a+')]) and stored_layout ~= FIRST_LAYOUT
end

-- The tenant's oldest member of a lane, or nil.
local function first_waiting(tenant, lane)
  local found = redis.call('ZRANGE', tenant.waiting, '[' .. lane .. ' ', '(' .. lane .. '!', 'BYLEX',
    'LIMIT', '0', '1')[1]
  return found and string.sub(found, #lane + 2)
end

-- Call it when a tenant's `waiting` has changed, so that `status.lua` need not read every tenant.
local function index_if_capped(tenant)
  if not tenant.max_running then return end
  local count = redis.call('ZCARD', tenant.waiting)
  if count > 0 then return redis.call('ZADD', key('capped'), count, tenant.name) end
  redis.call('ZREM', key('capped'), tenant.name)
end

local function account_of(tenant)
  if not tenant.account then
    local stored = redis.call('GET', key('tenant', tenant.name))
    tenant.account = stored and cmsgpack.unpack(stored) or {}
  end
  return tenant.account
end

local function ms_to_earn(tenant, tokens)
  return math.ceil(tokens * 60000 / tenant.tokens_per_minute)
end

-- It is kept until what the tenant has spent no longer counts.
local function save_account(tenant)
  local account, ttl_ms = tenant.account, ACCOUNT_TTL_MS
  if tenant.tokens_per_minute then ttl_ms = ttl_ms + ms_to_earn(tenant, account.spent or 0) end
  redis.call('SET', key('tenant', tenant.name), cmsgpack.pack(account), 'PX', ttl_ms)
end

-- `tokens_per_minute` is a token bucket that holds one minute's worth. A job pays its estimate as
-- it is accepted, and the difference as it ends.
local function spent_by(tenant)
  local account = account_of(tenant)
  local earned = math.max(0, NOW - (account.spent_at or NOW)) * tenant.tokens_per_minute / 60000
  return math.max(0, (account.spent or 0) - earned)
end

local function spend(tenant, tokens)
  local spent = math.max(0, spent_by(tenant) + tokens)
  tenant.account.spent, tenant.account.spent_at = spent, NOW
  save_account(tenant)
end

-- A job that is larger than the bucket is accepted when the bucket is full.
local function prepayment(tenant, estimate)
  return math.min(estimate, tenant.tokens_per_minute)
end

local function prepay(tenant, rid, estimate)
  if not tenant.tokens_per_minute then return end
  spend(tenant, prepayment(tenant, estimate))
  redis.call('HSET', key('job', rid), 'prepaid', prepayment(tenant, estimate))
end

-- A command that somebody has deleted from the stream must not count for ever.
local function drop_lost_commands(tenant)
  for _ = 1, 100 do
    local entry = first_waiting(tenant, 'unread')
    if not entry or read_command(entry) then return end
    redis.call('ZREM', tenant.waiting, 'unread ' .. entry)
  end
end

local function has_room(tenant, room)
  return redis.call('ZCARD', tenant.waiting) + room <= tenant.max_waiting
end

-- The limit that refuses `room` more jobs or this estimate, its value, and when to try again.
local function reached_limit(tenant, room, estimate)
  if tenant.max_waiting and not has_room(tenant, room) then
    drop_lost_commands(tenant)
    if not has_room(tenant, room) then return 'max_waiting', tenant.max_waiting, WAITING_RETRY_MS end
  end
  local limit = estimate and tenant.tokens_per_minute
  local excess = limit and spent_by(tenant) + prepayment(tenant, estimate) - limit or 0
  if excess > 0 then return 'tokens_per_minute', limit, ms_to_earn(tenant, excess) end
end
