// The search, the page of it and the open event are in the URL's fragment, so each has a link.

export const current = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

export function linkTo(place) {
  const given = Object.entries(place).filter(([, value]) => (value ?? "") !== "");
  return `#${new URLSearchParams(given)}`;
}

export function go(place) {
  // To assign an empty fragment would scroll to the top.
  if (linkTo(place) !== linkTo(current())) history.pushState(null, "", linkTo(place));
  dispatchEvent(new HashChangeEvent("hashchange"));
}
