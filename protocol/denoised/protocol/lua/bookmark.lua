#!lua flags=allow-oom
-- Return the reading position in a feed of endings, after moving it on to `args.cursor`.
local bookmark = key('read', args.name)
local cursor = redis.call('GET', bookmark) or '0-0'
if not args.cursor or order_of(args.cursor) <= order_of(cursor) then return cursor end
local ttl = redis.call('PTTL', key('done', args.name))
if ttl > 0 then redis.call('SET', bookmark, args.cursor, 'PX', ttl) end
return args.cursor
