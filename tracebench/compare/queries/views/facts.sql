select identities.*, unnest(item)
from identities
join (select run, position, unnest(provenance) as item, generate_subscripts(provenance, 1) as seq from grades) using (run)
order by position, seq
