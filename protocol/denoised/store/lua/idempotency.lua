#!lua flags=allow-oom
-- Act on the string `idempotency:<name>`, among the shared keys. Each action is a method of
-- IdempotencyStore (`idempotency.py`).
--
-- It is JSON. `digest` is that of the request's body. `holders` has a token, followed by a space,
-- for each request that may have queued the work. A record with no `holders` is kept until it expires.
local MAX_HOLDERS_BYTES = 1024
local name = key('idempotency', args.name)
local stored = redis.call('GET', name)
local record = stored and cjson.decode(stored)
local first, last
if args.holder and record and record.holders then
  first, last = string.find(record.holders, args.holder .. ' ', 1, true)
end

local actions = {}

function actions.read() return stored end

function actions.reserve()
  local own = cjson.decode(args.record)
  if not record then
    own.holders = args.holder .. ' '
    redis.call('SET', name, cjson.encode(own), 'EX', args.ttl_s)
  elseif record.digest == own.digest and record.holders and not first then
    record.holders = #record.holders < MAX_HOLDERS_BYTES and record.holders .. args.holder .. ' ' or nil
    redis.call('SET', name, cjson.encode(record), 'KEEPTTL')
  end
  return stored
end

function actions.confirm() redis.call('SET', name, args.record, 'XX', 'KEEPTTL') end

function actions.release()
  if not first then return end
  record.holders = string.sub(record.holders, 1, first - 1) .. string.sub(record.holders, last + 1)
  if record.holders == '' then return redis.call('UNLINK', name) end
  redis.call('SET', name, cjson.encode(record), 'KEEPTTL')
end

return actions[args.action]()
