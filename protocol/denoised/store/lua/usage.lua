-- Totals of the jobs that ended on each day (UTC), counted in days since 1970.
--
-- A field of `usage:<day>` is a tenant, a space and a model's name. Its value is a msgpack list:
-- finished, failed and aborted jobs, and then prompt, completion and cached tokens.
-- A row is set whole, not incremented, so that a replayed write does no harm. See `recover`.
local DAY_MS = 86400000
local TODAY = math.floor(NOW / DAY_MS)
local USAGE_COLUMNS = {finished = 1, failed = 2, aborted = 3}

local model_name, todays_totals
local usage_rows = {}

local function served_model()
  model_name = model_name or redis.call('HGET', key('model'), 'name') or ''
  return model_name
end

local function usage_field(tenant_name)
  return (tenant_name or DEFAULT_TENANT) .. ' ' .. served_model()
end

local function keep_usage(totals, ttl_ms)
  local days, expiry = key('usage_days'), (TODAY + 1) * DAY_MS + ttl_ms
  redis.call('PEXPIREAT', totals, expiry)
  redis.call('ZADD', days, TODAY, TODAY)
  if redis.call('PEXPIRETIME', days) < expiry then redis.call('PEXPIREAT', days, expiry) end
  -- Earlier days keep the period that held then.
  local oldest = redis.call('ZRANGE', days, 0, 0)[1]
  while redis.call('EXISTS', key('usage', oldest)) == 0 do
    redis.call('ZREM', days, oldest)
    oldest = redis.call('ZRANGE', days, 0, 0)[1]
  end
end

-- `tokens` is a list of a job's prompt, completion and cached tokens.
local function add_usage(tenant_name, status, tokens, ttl_ms)
  local field = usage_field(tenant_name)
  todays_totals = todays_totals or key('usage', TODAY)
  local row, is_new = usage_rows[field], false
  if not row then
    local stored = redis.call('HGET', todays_totals, field)
    row, is_new = stored and cmsgpack.unpack(stored) or {0, 0, 0, 0, 0, 0}, not stored
    usage_rows[field] = row
  end
  row[USAGE_COLUMNS[status]] = row[USAGE_COLUMNS[status]] + 1
  for i, count in ipairs(tokens) do row[3 + i] = row[3 + i] + count end
  redis.call('HSET', todays_totals, field, cmsgpack.pack(row))
  if is_new then keep_usage(todays_totals, ttl_ms) end
end

-- Write again the rows to which a torn write may have added one of this tenant's jobs.
local function rewrite_usage(tenant_name)
  for day = TODAY - 1, TODAY do
    local totals, field = key('usage', day), usage_field(tenant_name)
    local row = redis.call('HGET', totals, field)
    redis.call('HSET', totals, field, row or '')
    if not row then redis.call('HDEL', totals, field) end
  end
end
