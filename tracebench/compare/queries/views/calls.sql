-- For each view of call rows. `calls` has a row per run, with a list for each column.
with flat as (
    select run, position, generate_subscripts(phase, 1) as seq, unnest(columns(* exclude (run, position))) from calls
)
select identities.*, flat.* exclude (run, position)
from identities
join flat using (run)
order by position, seq
