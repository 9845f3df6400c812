package main

import (
	"bytes"
	"encoding/binary"
	"math"
	"sort"
	"time"

	pb "peermarket.example/seller/gen/peer/v1"
)

const maxPreviewRows = 262_144

// draw is all that the daemon knows of the data. It holds no true value.
type draw struct {
	Name    string
	Times   []int64
	Codes   [][]byte // by rung, up to the cap, then by row
	Centres []float64
	Shares  []float64
}

// newDraw cuts the public range from low to high into equal levels. Values beyond it join the end levels.
func newDraw(name string, rows []row, low, high, limit float64) *draw {
	d := &draw{Name: name}
	for _, epsilon := range ladder {
		if epsilon <= limit+1e-9 {
			d.Codes = append(d.Codes, bytes.Repeat([]byte{empty}, len(rows)))
		}
	}
	random, chain, width := newDice(), channels(len(rows), 1), (high-low)/levels
	var counts [levels]int
	for i, row := range rows {
		d.Times = append(d.Times, row.time)
		if math.IsNaN(row.value) {
			continue
		}
		level := byte(math.Max(0, math.Min(levels-1, (row.value-low)/(high-low)*levels)))
		counts[level]++
		for rung, code := range random.respond(level, chain)[:len(d.Codes)] {
			d.Codes[rung][i] = code
		}
	}
	total := 0.0
	for level, count := range counts {
		noisy := math.Max(1, float64(random.noisyCount(count, levelCost(len(rows), 1))))
		d.Centres = append(d.Centres, low+width*(float64(level)+0.5))
		d.Shares, total = append(d.Shares, noisy), total+noisy
	}
	for level := range d.Shares {
		d.Shares[level] /= total
	}
	return d
}

func (d *draw) step() int64 {
	gaps := make([]int64, len(d.Times)-1)
	for i := range gaps {
		gaps[i] = d.Times[i+1] - d.Times[i]
	}
	sort.Slice(gaps, func(i, j int) bool { return gaps[i] < gaps[j] })
	return gaps[len(gaps)/2]
}

func (d *draw) previewRung() int {
	if usual := rungOf(math.Log(10)); usual < len(d.Codes) {
		return usual
	}
	return len(d.Codes) - 1
}

func (d *draw) listing() *pb.Listing {
	rows := uint64(len(d.Times))
	return &pb.Listing{
		Name:           d.Name,
		Rows:           rows,
		PreviewEpsilon: ladder[d.previewRung()],
		ForSale:        true,
		Scopes:         true,
		RequireFirm:    true,
		Kind: &pb.Listing_ColumnListing{ColumnListing: &pb.ColumnListing{
			Names:       []string{d.Name},
			Step:        d.step(),
			FirstTime:   d.Times[0],
			LastTime:    d.Times[rows-1],
			HistoryRows: rows,
			Filled:      []uint64{rows - uint64(bytes.Count(d.Codes[0], []byte{empty}))},
			Centres:     pack(pb.ElementType_ELEMENT_TYPE_FLOAT64, d.Centres, 1, levels),
			Shares:      pack(pb.ElementType_ELEMENT_TYPE_FLOAT64, d.Shares, 1, levels),
		}},
	}
}

func (d *draw) preview() *pb.ColumnMeasurement {
	var times []int64
	var codes []byte
	shown, stored := previewRule(d.step(), int64(len(d.Times))), d.Codes[d.previewRung()]
	for i, moment := range d.Times {
		if shown(moment) && len(times) < maxPreviewRows {
			times, codes = append(times, moment), append(codes, stored[i])
		}
	}
	return &pb.ColumnMeasurement{Cells: cells(times, codes)}
}

// previewRule tells whether a time lies in the preview's runs.
func previewRule(step, historyRows int64) func(moment int64) bool {
	unit, thin := step, int64(1)
	for _, round := range []time.Duration{time.Second, time.Minute, time.Hour, 24 * time.Hour} {
		if length := round.Microseconds(); length >= step {
			if historyRows*step >= 2048*length {
				unit = length
			}
			break
		}
	}
	for historyRows > 524_288*thin {
		thin *= 2
	}
	return func(moment int64) bool {
		run := moment / (16 * unit)
		if moment%(16*unit) < 0 {
			run--
		}
		cycle := run >> 3
		return cycle%thin == 0 && uint64(run&7) == uint64(cycle)*uint64(cycle)*0x9E3779B97F4A7C15>>61
	}
}

func cells(times []int64, codes []byte) *pb.ColumnCells {
	rows := uint32(len(times))
	return &pb.ColumnCells{
		Times: pack(pb.ElementType_ELEMENT_TYPE_INT64, times, rows),
		Codes: pack(pb.ElementType_ELEMENT_TYPE_UINT8, codes, rows, 1),
	}
}

func pack[T byte | int64 | float32 | float64](element pb.ElementType, values []T, shape ...uint32) *pb.Array {
	var data bytes.Buffer
	binary.Write(&data, binary.LittleEndian, values) // a Buffer never fails
	return &pb.Array{ElementType: element, Shape: shape, Data: data.Bytes()}
}
