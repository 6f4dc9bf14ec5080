#!lua flags=allow-oom
-- Act on the records of files. Each action is a method of FileStore (`files.py`).
-- requires files
local actions = {}

-- The part of `args.quota` that one more file of this size would pass.
local function passed_limit(bytes)
  local stored = redis.call('HGET', key('file_bytes'), args.tenant) or 0
  if stored + bytes > args.quota.bytes then return 'bytes' end
  return redis.call('ZCARD', key('files', args.tenant)) >= args.quota.files and 'files'
end

local function stop_counting(id)
  local tenant, bytes = unpack(redis.call('HMGET', key('file', id), 'tenant', 'bytes'))
  if not bytes then return end
  redis.call('HDEL', key('file', id), 'bytes')
  add_to(key('file_bytes'), tenant, -bytes)
end

function actions.check() return passed_limit(args.bytes) end

function actions.add()
  if redis.call('EXISTS', key('file', args.file.id)) == 1 then return end
  return passed_limit(args.file.bytes) or add_file(args.tenant, args.file)
end

function actions.read() return read_file(args.id) end

function actions.list() return page_of('files', read_file) end

function actions.delete()
  if not read_file(args.id) then return end
  redis.call('HSET', key('file', args.id), 'expires', 0)
  redis.call('ZREM', key('files', args.tenant), args.id)
  redis.call('ZADD', key('file_removals'), NOW, args.id)
  if not redis.call('HGET', key('file', args.id), 'readers') then stop_counting(args.id) end
end

function actions.due()
  local due = redis.call('ZRANGE', key('file_removals'), '-inf', NOW, 'BYSCORE',
    'LIMIT', args.offset, args.count)
  return each(due, function(id)
    local is_overdue = tonumber(redis.call('ZSCORE', key('file_removals'), id)) + UNREACHED_MS < NOW
    return {id, redis.call('HGET', key('file', id), 'readers'), is_overdue}
  end)
end

function actions.drop()
  stop_counting(args.id)
  local tenant = redis.call('HGET', key('file', args.id), 'tenant')
  if tenant then redis.call('ZREM', key('files', tenant), args.id) end
  redis.call('ZREM', key('file_removals'), args.id)
  redis.call('UNLINK', key('file', args.id))
end

return actions[args.action]()
