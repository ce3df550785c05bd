select identities.*, unnest(item)
from identities
join (select run, position, unnest(checks) as item, generate_subscripts(checks, 1) as seq from grades) using (run)
order by position, seq
