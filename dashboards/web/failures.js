// What failed?

function showFailures(run) {
  const { groups, causes } = run.failures,
    total = sum(Object.values(run.statuses));
  const where = ({ dispatches }) =>
    dispatches.length > 2
      ? plural(dispatches.length, "dispatch", "dispatches")
      : dispatches.map(run.shorten).join(", ");
  table(
    "failure-table",
    [
      badgeColumn("Status", (group) => [group.status, ...(group.baselines ? ["baseline"] : [])]),
      numberColumn("Trials", (group) => group.count),
      {
        label: "Message",
        value: (group) => group.message,
        cell: (group) => group.message && element("pre.message", {}, group.message),
      },
      { label: "All have", wrap: true, value: (group) => settings(group.shared).join(" ") },
      { label: "Where", wrap: true, value: (group) => group.dispatches.join(" "), cell: where },
      {
        ...numberColumn("Example", (group) => group.trial),
        cell: (group) => trialLink(group.study, group.trial),
      },
    ],
    groups,
    {
      sort: "Trials",
      descending: true,
      example: "status=crashed",
      empty: total ? `Nothing failed, in ${plural(total, "trial")}.` : "No trial has finished yet.",
      caption:
        (causes > groups.length
          ? `The commonest ${groups.length} of ${count(causes)} causes. `
          : "") +
        "Messages that differ only in numbers and paths have one cause. The message shown is the example's own.",
    },
  );
  table(
    "skipped-table",
    ["Dispatch", "Target", "Reason"].map((label, i) => ({
      label,
      wrap: true,
      value: (row) => row[i],
    })),
    run.skipped,
  );
}
