select
    identities.*,
    client,
    stamp.model,
    stamp.client_version,
    outcome,
    success,
    invalid_reason,
    explanation,
    replaced,
    recall,
    expected_fact_ids_found,
    forbidden_fact_ids_found,
    metrics.continuation.all_model_tokens.total as total_tokens,
    metrics.continuation.tool_calls,
    metrics.continuation.duration_ms,
    metrics.continuation.cost_usd,
    validator_ms,
    activation.valid as activation_valid,
    state_digest,
    category,
    difficulty,
    retrieval_class,
    negative_control,
    run_total_tokens,
    run_cost_usd
from identities
join grades using (run)
order by position
