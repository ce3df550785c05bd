-- The columns that every view starts with.
select run, batch, scenario, arm, repetition, tier, success is not null and not replaced as counted
from grades
