#!lua
-- Add generates and record their jobs in one write, so that a client can tell lost from waiting.
local limits = redis.call('HMGET', key('meta'), 'max_command_bytes', 'max_waiting')
local unread, waiting = redis.call('XLEN', COMMANDS), count_waiting()

local function submit(item)
  local record = key('job', item.rid)
  local state, entry = unpack(redis.call('HMGET', record, 'state', 'entry'))
  if state and (state ~= 'submitted' or read_command(entry)) then return 'known' end

  local max_bytes = tonumber(limits[1]) or item.max_command_bytes
  local max_waiting = tonumber(limits[2]) or item.max_waiting
  if #item.data > max_bytes then return {'too_large', max_bytes} end
  if unread + waiting >= max_waiting then return {'overloaded', max_waiting} end

  stamp_layout()
  entry = redis.call('XADD', COMMANDS, '*', 'data', item.data)
  redis.call('HSET', record, 'state', 'submitted', 'entry', entry, 'unread', unread)
  unread = unread + 1
  return 'added'
end

return each(args.items, submit)
