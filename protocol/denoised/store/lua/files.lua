-- The records of uploaded files and of batches, among the shared keys. Their bytes are elsewhere.
--
--   file:<id>         hash  `tenant`; `record`, the file's JSON; `expires`; `readers`, the open
--                           batches that it is the input of; `bytes`, while they count in `file_bytes`
--   file_bytes        hash  tenant -> the size of its files
--   files:<tenant>    zset  the ids of a tenant's files, all with score 0. Ids sort by time
--   file_removals     zset  a name in the storage -> when its bytes are to be removed
--   batch:<id>        hash  `tenant`, `input`, `expires`; `request` and `progress`, JSON that only a
--                           gateway reads; `lease`; `cancelled_at`; `ended_as` and `ended_at`
--   batches:<tenant>  zset  like `files:<tenant>`; expires
--   batch_leases      zset  the id of an open batch -> when any gateway may take it
--   batch_counts      hash  tenant -> open batches
local DAY_MS = 86400000
local BATCH_KEPT_MS = 30 * DAY_MS  -- after its ending
-- How long work waits for a gateway that reaches its files, once it is overdue.
local UNREACHED_MS = 7 * DAY_MS

local function add_to(hash, field, change)
  local count = (redis.call('HGET', hash, field) or 0) + change
  if count > 0 then return redis.call('HSET', hash, field, count) end
  redis.call('HDEL', hash, field)
end

local function add_file(tenant, file)
  local expires = NOW + file.ttl_ms
  redis.call('HSET', key('file', file.id), 'tenant', tenant, 'record', file.record, 'expires', expires,
    'bytes', file.bytes)
  add_to(key('file_bytes'), tenant, file.bytes)
  redis.call('ZADD', key('files', tenant), 0, file.id)
  redis.call('ZADD', key('file_removals'), expires, file.id)
end

-- A file's JSON, unless it is another tenant's, deleted or expired.
local function read_file(id)
  local file = redis.call('HMGET', key('file', id), 'tenant', 'record', 'expires')
  return file[1] == args.tenant and tonumber(file[3]) > NOW and file[2]
end

-- One page of a tenant's list, as {id, what `read` gives for it}. `args.after` need not exist.
local function page_of(list, read)
  local name, from = key(list, args.tenant), args.after and '(' .. args.after
  local ids = args.ascending and redis.call('ZRANGE', name, from or '-', '+', 'BYLEX', 'LIMIT', 0, args.count)
    or redis.call('ZRANGE', name, from or '+', '-', 'BYLEX', 'REV', 'LIMIT', 0, args.count)
  return each(ids, function(id) return {id, read(id)} end)
end
