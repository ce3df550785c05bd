with measured as (
    select run, position, 'setup' as phase, metrics.setup as metrics from grades
    union all
    select run, position, 'continuation', metrics.continuation from grades
),
flat as (
    select run, position, phase, unnest(metrics) from measured where metrics is not null
)
select
    identities.*,
    phase,
    all_model_tokens.input_tokens,
    all_model_tokens.cache_creation_input_tokens,
    all_model_tokens.cache_read_input_tokens,
    all_model_tokens.output_tokens,
    all_model_tokens.total as total_tokens,
    parent_tokens.total as parent_tokens,
    subagent_tokens.total as subagent_tokens,
    addon_tokens.total as addon_tokens,
    flat.* exclude (
        run, position, phase, schema_version, provider, all_model_tokens, parent_tokens, subagent_tokens, addon_tokens
    )
from identities
join flat using (run)
order by position, phase desc
