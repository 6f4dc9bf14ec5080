#!lua flags=allow-oom
-- Give a queue its copies of tenants' settings, except where it has newer ones.
-- requires turns
local newly_limited = {}

local function copy(item)
  local stored = redis.call('HGET', key('settings'), item.tenant)
  local before = stored and cjson.decode(stored) or {version = -1}
  if before.version >= item.version then return end
  redis.call('HSET', key('settings'), item.tenant, item.settings)
  local tenant = tenant_of(item.tenant)
  if not tenant.max_running then
    redis.call('UNLINK', tenant.running)
    redis.call('ZREM', key('capped'), tenant.name)
  end
  if not before.max_running then newly_limited[tenant.name] = tenant.max_running and tenant end
  return before.max_running and tenant
end

local function count_if_newly_limited(rid)
  local job = read_job(rid, 'tenant', 'charge')
  local tenant = job.charge and newly_limited[job.tenant or DEFAULT_TENANT]
  if tenant then count_running(tenant, rid) end
end

-- Every copy is stored first, since a script reads a tenant's settings only once.
local were_limited = {}
for _, item in ipairs(args.items) do were_limited[#were_limited + 1] = copy(item) or nil end
for _, tenant in ipairs(were_limited) do restore_turns(tenant) end
for _, item in ipairs(args.items) do index_if_capped(tenant_of(item.tenant)) end

if not next(newly_limited) then return end
each(redis.call('ZRANGE', key('leases'), 0, -1), count_if_newly_limited)
for _, lane in ipairs(LANES) do
  for _, member in ipairs(string.find(lane, '^retry') and redis.call('ZRANGE', key('lane', lane), 0, -1) or {}) do
    count_if_newly_limited(string.sub(member, ORDER_WIDTH + 1))
  end
end
