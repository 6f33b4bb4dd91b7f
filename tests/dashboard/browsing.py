"""Steps that the tests take in the page."""


def settle(page):
    page.evaluate("() => new Promise(requestAnimationFrame)")  # So that the page has heard of the last step.
    page.wait_for_selector("body[aria-busy=false]", state="attached")
    assert page.locator(".banner", has_not_text="has not answered for").all_inner_texts() == []


def show(page, url):
    page.goto(url)
    settle(page)


def visit(page, view):
    page.click(f"nav [data-view={view}]")
    page.wait_for_selector(f"nav [data-view={view}][aria-current]")
    settle(page)


def views_of(page):
    settle(page)
    return page.locator("nav a").evaluate_all("links => links.map(link => link.dataset.view)")


def figure(page, part, chart=0):
    """An expression over what a chart has drawn, which is called `it`."""
    return page.locator(".chart").nth(chart).evaluate(f"({{ figure: it }}) => it && {part}")


def traces(page, chart=0):
    """By name, the points of each trace."""
    listed = figure(page, "it.traces.map((trace) => [trace.name, trace.y])", chart) or []
    return {name: [value for value in values if value is not None] for name, values in listed}


def range_of(page, axis, chart=0):
    return figure(page, f"it.{axis}.range", chart)


def column(page, title):
    titles = page.locator(".grid .head .cell")
    titles.last.wait_for()
    return page.locator(f".grid .body .cell:nth-child({titles.all_text_contents().index(title) + 1})")


def drag(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=4)
    page.mouse.up()


def zoom_in(page, chart=0):
    area = page.locator(".plot").nth(chart).bounding_box()
    y = area["y"] + area["height"] / 2
    drag(page, (area["x"] + 0.4 * area["width"], y), (area["x"] + 0.45 * area["width"], y))
    page.get_by_text("Reset zoom").wait_for()
    settle(page)


def drag_along(page, axis, top, bottom):
    """Straight down, between two shares of its height."""
    box = page.locator(f"[data-axis='{axis}']").bounding_box()
    drag(page, *((box["x"] + box["width"] / 2, box["y"] + it * box["height"]) for it in (top, bottom)))


def copied(page, what):
    page.context.grant_permissions(["clipboard-read"])
    page.get_by_label(f"Copy {what}", exact=True).last.click()
    return page.evaluate("navigator.clipboard.readText()")
