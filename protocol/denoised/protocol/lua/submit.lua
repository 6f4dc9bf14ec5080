#!lua
-- Add a generate and record its job in one write, so that a client can tell lost from waiting.
local job = read_job(args.rid, 'state', 'entry')
if job.state and (job.state ~= 'submitted' or read_command(job.entry)) then return {'known'} end

local limits = redis.call('HMGET', key('meta'), 'max_command_bytes', 'max_waiting')
local max_bytes = tonumber(limits[1]) or args.max_command_bytes
local max_waiting = tonumber(limits[2]) or args.max_waiting
if #args.data > max_bytes then return {'too_large', max_bytes} end
local unread = redis.call('XLEN', COMMANDS)
if unread + count_waiting() >= max_waiting then return {'overloaded', max_waiting} end

stamp_layout()
local id = redis.call('XADD', COMMANDS, '*', 'data', args.data)
redis.call('HSET', key('job', args.rid), 'state', 'submitted', 'entry', id, 'unread', unread)
return {'added'}
