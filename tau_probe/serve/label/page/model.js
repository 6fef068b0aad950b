// What the page knows. The actions change it, and the other modules draw it.
export const model = {
  state: null, // the server's
  view: "question", // or "look-alikes", "gallery" or "earlier"
  chosen: new Set(), // the images that the next answer is for, where there is a choice
  lookAlikes: [],
  shelf: null, // a page of the gallery
  earlier: null, // the answer that is being changed, among `entries`, and the view to go `back` to
  estimate: null,
};

export const isAsking = () => model.view === "question" || model.view === "look-alikes";
export const classes = () => model.state.classes.filter(Boolean); // The rest are unused keys.
export const earlierEntry = () => model.earlier.entries[model.earlier.place];

export function findClass(typed) {
  const name = typed.trim().replace(/\s+/g, " ").normalize().toLowerCase();
  return classes().find(([known]) => known.toLowerCase() === name)?.[0];
}

// The images among which the user chooses.
export function choices() {
  if (model.view === "gallery") return model.shelf.images.map(({ image }) => image);
  if (model.view === "look-alikes") return model.lookAlikes;
  return (model.view === "question" && model.state.question?.members) || [];
}
