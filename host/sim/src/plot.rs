//! Line plots, as SVG.

use std::{error::Error, ops::Range};

use plotters::{
    coord::ranged1d::{AsRangedCoord, ValueFormatter},
    prelude::*,
};

/// Okabe and Ito's colours, which colour-blind readers can tell apart.
const COLOURS: [(u8, u8, u8); 7] = [
    (0, 114, 178),
    (213, 94, 0),
    (0, 158, 115),
    (204, 121, 167),
    (230, 159, 0),
    (86, 180, 233),
    (0, 0, 0),
];

pub(crate) fn colour(line: usize) -> (u8, u8, u8) {
    COLOURS[line % COLOURS.len()]
}

pub(crate) struct Axis<'a, R> {
    pub(crate) title: &'a str,
    pub(crate) range: R,
    pub(crate) label: &'a dyn Fn(&f64) -> String,
}

pub(crate) fn lines<X>(
    x: Axis<'_, X>,
    y: Axis<'_, Range<f64>>,
    series: Vec<Vec<(f64, f64)>>,
) -> Result<String, Box<dyn Error + Send + Sync>>
where
    X: AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
{
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (960, 300)).into_drawing_area();
    let mut builder = ChartBuilder::on(&area);
    builder.margin(10).margin_right(30).x_label_area_size(44).y_label_area_size(70);
    let mut chart = builder.build_cartesian_2d(x.range, y.range)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.1))
        .axis_style(BLACK.mix(0.4))
        .label_style(("sans-serif", 16))
        .y_labels(6)
        .x_labels(12)
        .x_desc(x.title)
        .y_desc(y.title)
        .x_label_formatter(x.label)
        .y_label_formatter(y.label)
        .draw()?;
    for (line, points) in series.into_iter().enumerate() {
        let (red, green, blue) = colour(line);
        chart.draw_series(LineSeries::new(
            points,
            RGBColor(red, green, blue).mix(0.85).stroke_width(2),
        ))?;
    }
    area.present()?;
    drop((chart, area));
    Ok(svg)
}
