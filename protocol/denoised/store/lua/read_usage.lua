#!lua flags=no-writes
-- One page of the totals of the first day from `args.day` to `args.last_day` that has any:
-- {that day, the next cursor, fields and values}, or false. See `usage.lua`.
local day = redis.call('ZRANGE', key('usage_days'), args.day, args.last_day, 'BYSCORE', 'LIMIT', 0, 1)[1]
if not day then return false end
local cursor = tonumber(day) == args.day and args.cursor or 0
local page = redis.call('HSCAN', key('usage', day), cursor, 'COUNT', 1000)
return {tonumber(day), page[1], page[2]}
