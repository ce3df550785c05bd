-- Mean cost and pass rate per arm, over the scenarios that have both values in every arm that has any cost.
with axis as (
    -- Use cost_usd if every arm that has total_tokens has cost_usd too.
    select if(
        count(distinct arm) filter (metric = 'cost_usd') >= greatest(count(distinct arm), 1), 'cost_usd', 'total_tokens'
    ) as metric
    from cells
    where n > 0 and metric in ('cost_usd', 'total_tokens')
),
priced as (
    select arm, scenario, cost.mean as cost, passes.mean as pass_rate
    from (from cells semi join axis using (metric)) as cost
    join (from cells where metric = 'pass_rate') as passes using (arm, scenario)
    where cost.n > 0
),
common as (
    from priced
    qualify count(*) over (partition by scenario) = (select count(distinct arm) from priced)
)
select axis.metric, count(scenario), arm, avg(cost), avg(pass_rate)
from axis
left join common on true
group by axis.metric, arm
order by arm;
