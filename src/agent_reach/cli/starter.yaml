# Agent-Reach configuration. Keep it in Git: it holds no secret.
#   agent-reach serve --config agent-reach.yaml      loads it at the start
#   agent-reach apply agent-reach.yaml --dry-run     shows what loading it again would change

# Apps are the programs that call tools. Nothing is allowed unless it is granted here.
apps:
  - name: my-app
    can_call: ["gateway_*"]     # globs over tools, abilities and agent ids
    acts_for: ["*"]             # the users that it may open sessions for
    # Get its key with `agent-reach keys issue my-app`, or name a variable that holds one:
    # keyEnv: MY_APP_KEY

# A user's roles come from here or from a verified OIDC token, never from a request.
users:
  - name: user_42
    roles: [staff]

tools:
  # This one works at once, as it asks the gateway itself: agent-reach call gateway_health
  - name: gateway_health
    description: Whether the gateway on port 8080 is ready to serve calls
    executor:
      type: http
      method: GET
      endpoint: http://127.0.0.1:8080/readyz

  # - name: query_weather
  #   description: Current weather for a city   # what a model reads to choose this tool
  #   parameters:                               # JSON Schema; arguments are checked against it
  #     type: object
  #     properties:
  #       city: {type: string, description: The city's name}
  #     required: [city]
  #   executor:
  #     type: http
  #     method: GET                             # the default is POST with a JSON body
  #     endpoint: https://api.example.com/weather/{city}
  #     auth: {type: apiKey, keyEnv: WEATHER_API_KEY}   # callers never see it
  #   allow: {roles: [staff]}                   # needs a session whose user has this role
  #   mask: {patterns: [email, phone]}          # hidden in replies and in the ledger
  #   timeout: 10

# Agents receive messages, and may call tools and each other.
# agents:
#   - name: research.nlp.summary.v1             # {domain}.{team}.{function}.{version}
#     abilities: [text_summary]                 # globs of what it may declare
#     can_call: ["query_*"]

# Every call is recorded. Sampling only decides whose arguments and outputs are kept.
audit:
  sampling: {default: 1.0}
  retention_days: 90
