# Alert rules for Prometheus. List this file under `rule_files`.
groups:
  - name: agent-reach
    rules:
      - alert: AgentReachStoreDown
        expr: agent_reach_store_up == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} cannot write its ledger, and refuses calls. /readyz says why."}
      - alert: AgentReachUnknownOutcomes
        # The second half catches a target's first unknown call, whose series has no earlier sample to rise from.
        expr: >
          sum by (tenant, target) (increase(agent_reach_calls_total{status="unknown"}[10m])) > 0
          or sum by (tenant, target) (agent_reach_calls_total{status="unknown"} unless agent_reach_calls_total offset 10m)
        labels: {severity: warning}
        annotations: {summary: "Calls to {{ $labels.target }} may or may not have taken effect, and need a person."}
      - alert: AgentReachLowSuccessRate
        expr: >
          sum by (tenant, target) (rate(agent_reach_calls_total{status=~"failed|unknown|expired"}[10m]))
          / sum by (tenant, target) (rate(agent_reach_call_duration_seconds_count[10m])) > 0.2
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "More than a fifth of the calls to {{ $labels.target }} do not succeed."}
      - alert: AgentReachBreakerOpen
        expr: max by (tenant) (avg_over_time(agent_reach_open_breakers[5m])) > 0.5
        labels: {severity: warning}
        annotations: {summary: "An upstream of {{ $labels.tenant }} keeps failing."}
      - alert: AgentReachMessagesWaiting
        expr: max by (tenant) (agent_reach_waiting_messages) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Messages of {{ $labels.tenant }} have waited for 15 minutes. See `agent-reach agents`."}
      - alert: AgentReachAgentLoop
        expr: sum by (tenant) (increase(agent_reach_errors_total{code=~"max_hops_exceeded|max_calls_exceeded|deadlock"}[10m])) > 0
        labels: {severity: warning}
        annotations: {summary: "Agents of {{ $labels.tenant }} are calling each other in a loop."}
