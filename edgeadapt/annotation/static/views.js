// A view is a filter on the items. This also decides their order.

export const PENDING_VIEW = {
  title: "To label",
  matches: (item) => item.status === "pending" && !item.validation,
};
export const VALIDATION_VIEW = {
  title: "Validation",
  matches: (item) => item.status === "pending" && item.validation,
};
export const SKIPPED_VIEW = { title: "Skipped", matches: (item) => item.status === "skipped" };

/** Return the view of a class by its index, which a rename does not change. */
export const createClassView = (classIndex, getClasses) => ({
  classIndex,
  get title() {
    return `Labelled ${getClasses()[classIndex] ?? "with a removed class"}`;
  },
  matches: (item) => item.label !== null && item.label === getClasses()[classIndex],
});

/** Return `items` with the lowest score first, and those without a prediction last. */
export function sortByScore(items) {
  const getScore = (item) => item.prediction?.score ?? 2;
  return items.toSorted((first, second) => getScore(first) - getScore(second));
}

/** Divide the items of `view` into sections, each {title, items}. */
export function createSections(view, items) {
  if (view !== PENDING_VIEW) {
    const getTitle = ({ validation }) =>
      validation && view !== VALIDATION_VIEW ? `${view.title}: validation` : view.title;
    return [...Map.groupBy(items, getTitle)].map(([title, members]) => ({ title, items: members }));
  }
  // The frames that `serve` saved have a prediction and no group.
  const getSortKey = (item) => item.group ?? (item.prediction ? -1 : Number.MAX_SAFE_INTEGER);
  const groups = [...Map.groupBy(sortByScore(items), getSortKey)];
  groups.sort(([first], [second]) => first - second);
  let groupCount = 0;
  return groups.map(([, members]) => {
    const [{ group, prediction }] = members;
    const ungroupedTitle = prediction ? "Least sure first" : "Not grouped";
    return { title: group === null ? ungroupedTitle : `Group ${++groupCount}`, items: members };
  });
}
