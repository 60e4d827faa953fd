apps:
  - {name: assistant, can_call: ["browser.*"], acts_for: ["*"]}

sources:
  - name: browser
    type: mcp
    # The gateway's sandbox takes the place of Chromium's own, which cannot start inside it.
    command: [node, ./node_modules/@playwright/mcp/cli.js, --headless, --isolated, --no-sandbox,
              --executable-path, /usr/lib/chromium/chromium, --output-dir, /tmp/browser]
    per_user: true          # A browser holds cookies and open pages, so each user has their own.
    max_processes: 4
    timeout: 60
    include: [browser_navigate, browser_navigate_back, browser_snapshot, browser_click, browser_type,
              browser_take_screenshot, browser_close]
    sandbox:
      memory_mb: 2048
      processes: 512
      scratch_mb: 256
      network: ["127.0.0.1:8000"]   # The only site that the browser can reach.
