package main

import (
	"bytes"
	"context"
	"encoding/hex"
	"math"
	"sync"
	"time"
	"unicode/utf8"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	pb "peermarket.example/seller/gen/peer/v1"
)

const (
	maxMoney     = 100_000_000_000_000
	offersPerDay = 200
	chunkRows    = 4_096 // 9 bytes each; with maxRows, within the limit on chunks
)

var (
	errListing   = &refusal{pb.Reason_REASON_UNKNOWN_LISTING, codes.NotFound, "no listing has that name"}
	errMismatch  = &refusal{pb.Reason_REASON_MISMATCH, codes.InvalidArgument, "the listing holds columns"}
	errChanged   = &refusal{pb.Reason_REASON_LISTING_CHANGED, codes.FailedPrecondition, "the listing has no terms, has one edition, and is not live"}
	errCredit    = &refusal{pb.Reason_REASON_CREDIT_LIMIT, codes.PermissionDenied, "you have an overdue or disputed debt here"}
	errOffers    = &refusal{pb.Reason_REASON_TOO_MANY_OFFERS, codes.ResourceExhausted, "you have had today's answers"}
	errStanding  = &refusal{pb.Reason_REASON_NO_STANDING_OFFER, codes.FailedPrecondition, "no accepted offer stands for this contract"}
	errDeal      = &refusal{pb.Reason_REASON_UNKNOWN_DEAL, codes.NotFound, "you have no deal with that id"}
	errState     = &refusal{pb.Reason_REASON_WRONG_STATE, codes.FailedPrecondition, "the deal's state does not allow this"}
	errUnderpaid = &refusal{pb.Reason_REASON_UNDERPAID, codes.InvalidArgument, "the amount is below the price"}
)

var endings = map[pb.Outcome]struct{ from, to state }{
	pb.Outcome_OUTCOME_SETTLED:  {delivered, settled},
	pb.Outcome_OUTCOME_DISPUTED: {delivered, disputed},
	pb.Outcome_OUTCOME_LAPSED:   {agreed, lapsed},
}

type market struct {
	pb.UnimplementedSellerServiceServer
	*gate
	cost        float64
	draw        draw
	listing     *pb.Listing
	preview     *pb.ColumnMeasurement
	ledgerMutex sync.Mutex
}

func (m *market) Describe(ctx context.Context, request *pb.Signed) (*pb.Signed, error) {
	return m.unary(ctx, request, &pb.CatalogRequest{}, func(c *call) (*pb.Signed, error) {
		return c.reply(&pb.Catalog{Listings: []*pb.Listing{m.listing}}), nil
	})
}

func (m *market) Measure(ctx context.Context, request *pb.Signed) (*pb.Signed, error) {
	query := &pb.Query{}
	return m.unary(ctx, request, query, func(c *call) (*pb.Signed, error) {
		if query.Listing != m.listing.Name {
			return nil, errListing
		}
		if query.GetColumns() == nil {
			return nil, errMismatch
		}
		return c.reply(&pb.MeasurementResponse{Kind: &pb.MeasurementResponse_Columns{Columns: m.preview}}), nil
	})
}

func (m *market) Offer(ctx context.Context, request *pb.Signed) (*pb.Signed, error) {
	offer := &pb.PriceOffer{}
	return m.unary(ctx, request, offer, func(c *call) (*pb.Signed, error) {
		if err := m.checkOffer(offer); err != nil {
			return nil, err
		}
		id, result := hex.EncodeToString(c.header.RequestId), &pb.OfferAnswer{}
		err := m.transact(c.caller, func(a *account) error {
			switch earlier := a.Answers[id]; {
			case earlier != nil && !bytes.Equal(earlier.Offer, request.Body):
				return errReused
			case earlier != nil:
			case a.hasBadDebt():
				return errCredit
			case len(a.Answers) >= offersPerDay:
				return errOffers
			default:
				a.Answers[id] = &answer{At: time.Now(), Offer: request.Body, Accepted: m.accepts(offer)}
			}
			result.Accepted = a.Answers[id].Accepted
			return nil
		})
		return c.reply(result), err
	})
}

func (m *market) checkOffer(offer *pb.PriceOffer) error {
	expected := offer.GetExpectedSellers()
	switch {
	case offer.Listing != m.listing.Name:
		return errListing
	case len(offer.TermsDigest) > 0, offer.Edition != 0, offer.Live != nil:
		return errChanged
	case rungOf(offer.Epsilon) < 0,
		offer.Price < 0, offer.Price > maxMoney,
		offer.Rows < 1, offer.Rows > m.listing.Rows,
		offer.MaxSellers < 1,
		!(0 <= offer.BonusRate && offer.BonusRate <= 1), // negated, so that NaN fails
		!(0 <= expected && expected <= float64(offer.MaxSellers)):
		return errMalformed
	}
	return nil
}

func (m *market) accepts(offer *pb.PriceOffer) bool {
	cost := m.cost * float64(offer.Rows) / 1000 * offer.Epsilon
	return rungOf(offer.Epsilon) < len(m.draw.Codes) && float64(offer.Price)/100 >= cost
}

func (m *market) Agree(ctx context.Context, request *pb.Signed) (*pb.Signed, error) {
	contract := &pb.Contract{}
	return m.unary(ctx, request, contract, func(c *call) (*pb.Signed, error) {
		id := hex.EncodeToString(c.header.BodyDigest)
		acceptance := c.reply(&pb.Acceptance{Deal: id})
		return acceptance, m.transact(c.caller, func(a *account) error {
			earlier, offer := a.Answers[hex.EncodeToString(contract.OfferId)], &pb.PriceOffer{}
			switch known := a.Deals[id]; {
			case known != nil && known.State == lapsed:
				return errState
			case known != nil:
				return nil
			case len(contract.Nonce) > 32:
				return errMalformed
			case a.hasBadDebt():
				return errCredit
			case earlier == nil || !earlier.Accepted || earlier.Used || time.Since(earlier.At) > offerLifetime,
				proto.Unmarshal(earlier.Offer, offer) != nil || !proto.Equal(offer, contract.Offer):
				return errStanding
			}
			earlier.Used = true
			a.Deals[id] = &deal{
				State:    agreed,
				MovedAt:  time.Now(),
				Price:    offer.Price,
				Rung:     rungOf(offer.Epsilon),
				Rows:     int(offer.Rows),
				Evidence: marshal(&pb.Receipt{Contract: request, Acceptance: acceptance}),
			}
			return nil
		})
	})
}

func (m *market) Deliver(request *pb.Signed, stream pb.SellerService_DeliverServer) error {
	wanted := &pb.DeliveryRequest{}
	return m.handle(stream.Context(), request, wanted, func(c *call) error {
		var d *deal
		err := m.transact(c.caller, func(a *account) error {
			switch d = a.Deals[wanted.Deal]; {
			case d == nil:
				return errDeal
			case d.State == lapsed:
				return errState
			case int64(wanted.FirstChunk)*chunkRows >= int64(d.Rows):
				return errMalformed
			case d.State == agreed:
				d.move(delivered)
			}
			return nil
		})
		for index, last := wanted.FirstChunk, false; err == nil && !last; index++ {
			if _, err := m.caller(stream.Context()); err != nil {
				return err
			}
			start, end := int(index)*chunkRows, int(index+1)*chunkRows
			if last = end >= d.Rows; last {
				end = d.Rows
			}
			part := &pb.ColumnChunk{Cells: cells(m.draw.Times[start:end], m.draw.Codes[d.Rung][start:end])}
			err = stream.Send(c.reply(&pb.Chunk{Deal: wanted.Deal, Index: index, Last: last, Kind: &pb.Chunk_Columns{Columns: part}}))
		}
		return err
	})
}

func (m *market) Settle(ctx context.Context, request *pb.Signed) (*pb.Signed, error) {
	s := &pb.Settlement{}
	return m.unary(ctx, request, s, func(c *call) (*pb.Signed, error) {
		countersignature := c.reply(&pb.Countersignature{SettlementDigest: c.header.BodyDigest})
		ending, known := endings[s.Outcome]
		return countersignature, m.transact(c.caller, func(a *account) error {
			d := a.Deals[s.Deal]
			switch {
			case d == nil:
				return errDeal
			case !known, math.IsNaN(s.Shapley), math.IsInf(s.Shapley, 0), utf8.RuneCountInString(s.Complaint) > 2000,
				s.Amount < 0, s.Amount > maxMoney, s.Amount > 0 && ending.to != settled, s.Ticks > 0:
				return errMalformed
			case ending.to == settled && s.Amount < d.Price:
				return errUnderpaid
			case bytes.Equal(d.SettlementDigest, c.header.BodyDigest):
				return nil
			case d.SettlementDigest != nil, d.State != ending.from && d.State != ending.to:
				return errState
			}
			d.move(ending.to)
			d.SettlementDigest = c.header.BodyDigest
			d.Evidence = append(d.Evidence, marshal(&pb.Receipt{Settlement: request, Countersignature: countersignature})...)
			return nil
		})
	})
}
