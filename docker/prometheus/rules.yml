# An alert on a fraction needs a count of events as well, so that a handful of requests cannot fire it.
groups:
  - name: abstention
    rules:
      - record: finding:demur_decisions:increase6h
        expr: sum by (model, finding) (increase(demur_decisions_total[6h]))
      - record: finding:demur_abstentions:ratio6h
        expr: sum by (model, finding) (increase(demur_abstentions_total[6h])) / finding:demur_decisions:increase6h
      - record: finding:demur_expected_abstention:ratio
        expr: avg by (model, finding) (demur_expected_abstention_ratio)
      # How far the share is from the card's, in binomial standard errors.
      - record: finding:demur_abstentions:z6h
        expr: |
          (finding:demur_abstentions:ratio6h - finding:demur_expected_abstention:ratio)
          / sqrt(finding:demur_expected_abstention:ratio * (1 - finding:demur_expected_abstention:ratio)
                 / finding:demur_decisions:increase6h)

      - alert: DemurAbstainsTooOften
        expr: |
          finding:demur_abstentions:ratio6h > 1 - 0.75 * (1 - finding:demur_expected_abstention:ratio)
          and finding:demur_abstentions:z6h > 3
          and finding:demur_decisions:increase6h >= 50
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: The model answers a quarter less often than its card expects. The images or patients have changed.

      - alert: DemurAbstainsTooRarely
        expr: |
          finding:demur_abstentions:ratio6h < 0.5 * finding:demur_expected_abstention:ratio
          and finding:demur_abstentions:z6h < -3
          and finding:demur_decisions:increase6h >= 50
        for: 15m
        labels: { severity: critical }
        annotations:
          summary: The model abstains half as often as its card expects, so it may be answering where it should not.

      # A view that only some findings refuse is no surge, so the least affected finding counts.
      # One that has no calibration never gives this reason, and a flag has no abstentions.
      - alert: DemurOutOfDomainSurge
        expr: |
          min by (model) (
            sum by (model, finding) (increase(demur_abstentions_total{reason="outside_domain"}[1h]))
            / sum by (model, finding) (increase(demur_decisions_total[1h]))
            unless sum by (model, finding) (increase(demur_abstentions_total{reason="not_calibrated"}[1h])) > 0
          ) > 0.25
          and max by (model) (sum by (model, finding) (increase(demur_decisions_total[1h]))) >= 40
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Over a quarter of the input is not what the model was trained on. Check what is routed to Demur.

  # These series come from the store, and every replica gives the same. So they are never summed over replicas.
  - name: outcomes
    rules:
      - record: finding:demur_recorded_verdicts:count
        expr: max by (model, version, finding, decision) (demur_recorded_verdicts)
      # Of the versions that are served.
      - record: finding:demur_outcomes:count
        expr: |
          max by (model, version, finding, decision, truth) (demur_outcomes)
          and on (version) finding:demur_recorded_verdicts:count

      # The bound already allows for chance, and for how few studies of each worklist tier were checked.
      - alert: DemurBreaksItsPromise
        expr: |
          max by (model, version, finding, measure) (demur_observed_lower_bound_ratio)
          > max by (model, version, finding, measure) (demur_promised_ratio)
        labels: { severity: critical }
        annotations:
          summary: Readers find more errors than the model's card promises. Do not rely on it until it is recalibrated.

      - alert: DemurNegativesUnchecked
        expr: |
          max by (model, version, finding, decision) (demur_too_few_outcomes{decision=~"negative|normal"}) == 1
          and finding:demur_recorded_verdicts:count >= 500
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: Too few negatives have an outcome, so misses would go unseen. Read the worklist's random sample.

      # The urgent tier is left out: it may hold only one study, which a reader has yet to open.
      - alert: DemurTierUnchecked
        expr: |
          max by (model, version, finding, tier) (demur_too_few_tier_outcomes{tier!="urgent"}) == 1
          and on (version, finding) demur_promised_ratio
          and on (version, finding) sum by (version, finding) (finding:demur_recorded_verdicts:count) >= 500
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: A worklist tier has too few outcomes, so the error rates are unknown. Read 30 of its studies.

      - alert: DemurRecordsDown
        expr: min(demur_records_up) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: A replica cannot read the records store, and so gives no verdicts.

  - name: service
    rules:
      # A replica that stops leaves DNS, and its `up` series with it.
      - alert: DemurDown
        expr: absent(up{job="demur"} == 1)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No replica answers.

      - record: code:demur_requests:increase15m
        expr: sum by (code) (increase(demur_requests_total[15m]))

      - alert: DemurErrors
        expr: |
          code:demur_requests:increase15m{code="internal_error"} >= 10
          > 0.05 * scalar(sum(code:demur_requests:increase15m))
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Over 5% of requests fail inside Demur. Its log has the cause.

      - alert: DemurUnavailable
        expr: |
          code:demur_requests:increase15m{code="unavailable"} >= 10
          > 0.05 * scalar(sum(code:demur_requests:increase15m))
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Over 5% of requests get a 503. Decoders are being killed, a GPU fails, or records cannot be written.

      - alert: DemurLosesAuditLines
        expr: sum(increase(demur_dropped_log_lines_total[15m])) > 0
        labels: { severity: warning }
        annotations:
          summary: Audit lines are dropped, since whatever collects standard error does not keep up.

      - alert: DemurOverloaded
        expr: |
          code:demur_requests:increase15m{code="overloaded"} >= 20
          > 0.1 * scalar(sum(code:demur_requests:increase15m))
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Over 10% of requests are turned away as busy. Add replicas.

      - alert: DemurSlow
        expr: |
          histogram_quantile(0.9, sum by (le) (rate(demur_predict_seconds_bucket[15m]))) > 10
          and sum(increase(demur_predict_seconds_count[15m])) >= 50
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Over 10% of answers take more than 10 s. The dashboard shows in which stage.
