#!lua flags=allow-oom
-- Act on the records of files. Each action is a method of FileStore (`files.py`).
-- requires files
local actions = {}

function actions.add() add_file(args.tenant, args.file) end

function actions.read() return read_file(args.id) end

function actions.list() return page_of('files', read_file) end

function actions.delete()
  if not read_file(args.id) then return end
  redis.call('HSET', key('file', args.id), 'expires', 0)
  redis.call('ZREM', key('files', args.tenant), args.id)
  redis.call('ZADD', key('file_removals'), NOW, args.id)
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
  local tenant = redis.call('HGET', key('file', args.id), 'tenant')
  if tenant then redis.call('ZREM', key('files', tenant), args.id) end
  redis.call('ZREM', key('file_removals'), args.id)
  redis.call('UNLINK', key('file', args.id))
end

return actions[args.action]()
