-- One row per arm, scenario and metric. An excluded run has null values, so that it counts as missing.
create table cells as
with unpacked as (
    select *, unnest(readings) as reading, generate_subscripts(readings, 1) as position from runs
),
observations as (
    -- Treat an impossible value as unknown, so that it cannot overflow a variance.
    select *, if(reading between 0 and 1e30, reading, null) as value from unpacked
),
totals as (
    select
        arm,
        scenario,
        position,
        bool_or(expects_facts) as expects_facts,
        count(*) as runs,
        count(value) as n,
        count(value) filter (censored) as censored,
        avg(value) as mean,
        var_samp(value) as variance
    from observations
    group by arm, scenario, position
)
select
    arm,
    scenario,
    metric,
    runs,
    n,
    -- The pass rate and recall of a censored run are exactly 0. Its other values are only lower bounds.
    runs - n + if(is_rate, 0, censored) as incomplete,
    mean,
    variance
from totals
join metrics using (position)
where expects_facts or metric != 'recall';
